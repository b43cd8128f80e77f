// Hermes's format, which is also Qwen2.5's and Qwen3's:
//
//   <tool_call>
//   {"name": "f", "arguments": {...}}
//   </tool_call>
#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_json_format.h"

namespace kvkeep {
namespace {

class Hermes final : public MarkedJsonFormat {
 public:
  Hermes()
      : MarkedJsonFormat({.gap = "\n",
                          .open = "<tool_call>",
                          .first = "\n",
                          .next = "\n",
                          .close = "\n</tool_call>",
                          .ends = {"</tool_call>"},
                          .tokens = {"<tool_call>", "</tool_call>"}}) {}

  std::string_view name() const override { return "hermes"; }

  bool Detect(std::string_view source) const override {
    return Mentions(source, "tools") && Mentions(source, layout().open);
  }

  // SmolLM3's template describes the format, and leaves old calls to the caller.
  void PrepareChat(Json& variables, const TemplateGaps& gaps) const override {
    if (gaps.calls) WriteCallsAsText(variables, JsonCallText);
  }

  void AdaptChat(Json& variables) const override { FillInTools(variables); }
};

}  // namespace

const ToolFormat& HermesFormat() {
  static const Hermes kFormat;
  return kFormat;
}

}  // namespace kvkeep
