// The format of Qwen3-Coder, Qwen3.5 and Nemotron 3:
//
//   <tool_call>
//   <function=f>
//   <parameter=a>
//   any text
//   </parameter>
//   </function>
//   </tool_call>
#include "server/chat/tool_formats/tagged_calls.h"

namespace kvkeep {
namespace {

class Qwen3Xml final : public TaggedFormat {
 public:
  Qwen3Xml()
      : TaggedFormat({.gap = "\n\n",
                      .open = "<tool_call>",
                      .first = "\n<function=",
                      .next = "\n",
                      .close = "\n</tool_call>",
                      .ends = {"</tool_call>"},
                      .has_loose_line_breaks = true,
                      .tokens = {"<tool_call>", "</tool_call>"}},
                     {.after_name = ">\n",
                      .arguments = {.values = ArgumentSpelling::Values::kText,
                                    .before_name = "<parameter=",
                                    .after_name = ">\n",
                                    .padding = "\n",
                                    .value_end = "</parameter>",
                                    .after_value = "\n"},
                      .key_end = ">",
                      .end = "</function>"}) {}

  std::string_view name() const override { return "qwen3_coder"; }
  std::string_view alias() const override { return "qwen3_xml"; }

  bool Detect(std::string_view source) const override {
    return Mentions(source, layout().open) && Mentions(source, "<function=");
  }
};

}  // namespace

const ToolFormat& Qwen3XmlFormat() {
  static const Qwen3Xml kFormat;
  return kFormat;
}

}  // namespace kvkeep
