// A marked format in which each CALL is {"name": "f", "arguments": {...}}.
#pragma once

#include <memory>
#include <string>

#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_format.h"

namespace kvkeep {

class MarkedJsonFormat : public MarkedFormat {
 public:
  using MarkedFormat::MarkedFormat;

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const final {
    return std::make_unique<JsonCall>(JsonCall::Rules{});
  }

 private:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const final {
    return JsonCallGrammar(demand, "arguments", writer);
  }
};

}  // namespace kvkeep
