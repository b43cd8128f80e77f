// The decoders that wait on one job. For the engine's thread.
#pragma once

#include <memory>
#include <vector>

#include "kvkeep/request.h"

namespace kvkeep {

struct Client {
  RequestId request_id{};  // A fork's job has one of the ids that follow its request's.
  std::unique_ptr<Decoder> decoder;
  std::unique_ptr<BeamDecoder> beam_decoder;
  std::vector<std::unique_ptr<Decoder>> forks;  // Until the prompt is computed.
  CacheRetention retention;

  template <typename Visit>
  void ForEachListener(const Visit& visit) const {
    if (decoder) visit(*decoder);
    if (beam_decoder) visit(*beam_decoder);
    for (const std::unique_ptr<Decoder>& fork : forks) visit(*fork);
  }
};

}  // namespace kvkeep
