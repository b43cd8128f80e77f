#include "server/llama/quantize.h"

#include <llama.h>

#include "server/llama/runtime.h"

namespace kvkeep {

Status Quantize(const std::filesystem::path& source, const std::filesystem::path& destination,
                int file_type) {
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = static_cast<llama_ftype>(file_type);
  return InitializeLlama().and_then([&] {
    return CallLlama(ErrorCode::kIo, [&] {
      return llama_model_quantize(source.c_str(), destination.c_str(), &params) == 0;
    });
  });
}

}  // namespace kvkeep
