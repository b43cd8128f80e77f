// GLM's format. GLM-4.5 and 4.6 begin a new line before each tag that opens, and before the last:
//
//   <tool_call>f<arg_key>a</arg_key><arg_value>any text</arg_value></tool_call>
#include "server/chat/tool_formats/tagged_calls.h"

namespace kvkeep {
namespace {

class Glm final : public TaggedFormat {
 public:
  explicit Glm(bool has_lines)
      : TaggedFormat({.gap = has_lines ? "\n" : "",
                      .open = "<tool_call>",
                      .next = has_lines ? "\n" : "",
                      .has_loose_line_breaks = has_lines,
                      .tokens = {"<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>",
                                 "<arg_value>", "</arg_value>"}},
                     {.after_name = has_lines ? "\n" : "",
                      .arguments = {.values = ArgumentSpelling::Values::kText,
                                    .before_name = "<arg_key>",
                                    .after_name = has_lines ? "</arg_key>\n<arg_value>"
                                                            : "</arg_key><arg_value>",
                                    .value_end = "</arg_value>",
                                    .after_value = has_lines ? "\n" : ""},
                      .key_end = "</arg_key>",
                      .value_start = "<arg_value>",
                      .end = "</tool_call>"}),
        has_lines_(has_lines) {}

  std::string_view name() const override { return has_lines_ ? "glm45" : "glm47"; }

  bool Detect(std::string_view source) const override {
    return Mentions(source, layout().open) && Mentions(source, "<arg_key>") &&
           Mentions(source, "</arg_key><arg_value>") != has_lines_;
  }

 private:
  const bool has_lines_;
};

}  // namespace

const ToolFormat& Glm45Format() {
  static const Glm kFormat(/*has_lines=*/true);
  return kFormat;
}

const ToolFormat& Glm47Format() {
  static const Glm kFormat(/*has_lines=*/false);
  return kFormat;
}

}  // namespace kvkeep
