#include "cli/chat_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "lib/base/files.h"
#include "lib/base/strings.h"
#include "server/chat/chat_template.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kMaxTemplateBytes = 1 << 20;

std::vector<std::string_view> ToolCallParsers() {
  std::vector<std::string_view> names = {"auto"};
  for (const ToolFormat* format : ToolFormats()) {
    for (const std::string_view name : {format->name(), format->alias()}) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

// Jinja itself reads any kind of line end as "\n".
Result<std::string> ReadTemplate(const std::string& file) {
  Result<std::string> source = ReadSmallFile(file, kMaxTemplateBytes);
  if (!source) return source;
  *source = std::string(WithoutByteOrderMark(*source));
  // Blank lines that an editor left after the last tag would end every prompt.
  if (Trim(*source).ends_with('}')) source->resize(source->rfind('}') + 1);
  const auto refuse = [&](std::string_view problem) {
    return Fail(ErrorCode::kInvalidArgument, fmt::format("{}: {}", file, problem));
  };
  if (ToValidUtf8(*source) != *source || source->find('\0') != std::string::npos) {
    return refuse("a chat template must be saved as UTF-8");
  }
  if (source->find("messages") == std::string::npos) {
    return refuse("this is not a chat template: it never reads `messages`");
  }
  if (Trim(*source).starts_with('{') && source->find("\"chat_template\"") != std::string::npos) {
    return refuse("this is JSON; save its \"chat_template\" as a Jinja file");
  }
  if (const Status compiled = ChatTemplate(*source, {}).Start(); !compiled) {
    return refuse(compiled.error().message);
  }
  return source;
}

}  // namespace

std::vector<Argument> ChatArguments(ChatFlags& flags) {
  static const std::vector<std::string_view> kToolCallParsers = ToolCallParsers();
  return {
      {"--chat-template", &flags.template_file, "A Jinja file to use in place of the model's own"},
      {"--tool-call-parser", ChoiceValue{&flags.tool_call_parser, kToolCallParsers},
       "The format of the model's tool calls; auto is what the template shows"},
      {"--keep-billing-header", &flags.keep_billing_header,
       "Keep a system prompt's first line if it is x-anthropic-billing-header (default: drop it)"},
  };
}

Result<ChatOptions> LoadChatOptions(const ChatFlags& flags) {
  ChatOptions options{.keep_billing_header = flags.keep_billing_header};
  for (const ToolFormat* format : ToolFormats()) {
    if (format->name() == flags.tool_call_parser || format->alias() == flags.tool_call_parser)
      options.tool_format = format;
  }
  if (flags.template_file.empty()) return options;
  return ReadTemplate(flags.template_file).map([&](std::string source) {
    options.template_source = std::move(source);
    return options;
  });
}

}  // namespace kvkeep
