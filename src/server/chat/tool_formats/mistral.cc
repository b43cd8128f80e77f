// Mistral's two formats, the first since 2025. Some of those models write an id after the name.
//
//   [TOOL_CALLS]f[ARGS]{...}[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{...}
//   [TOOL_CALLS][{"name": "f", "arguments": {...}, "id": "a1b2c3d4e"}, ...]
#include <algorithm>
#include <cctype>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "lib/base/strings.h"
#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/json_calls.h"
#include "server/chat/tool_formats/marked_format.h"

namespace kvkeep {
namespace {

constexpr size_t kMistralIdBytes = 9;

// Its templates refuse any other id than nine letters and digits. The same id always gives the same
// one, in any process, so that prompts keep their prefixes. This is FNV-1a.
void ShortenId(Json& id) {
  const std::string given = id.is_string() ? id.get<std::string>() : "";
  const auto fits = [](unsigned char byte) { return std::isalnum(byte) != 0; };
  if (given.size() == kMistralIdBytes && std::ranges::all_of(given, fits)) return;
  uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : given) hash = (hash ^ byte) * 0x100000001b3;
  constexpr std::string_view kDigits =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  std::string made;
  for (; made.size() < kMistralIdBytes; hash /= kDigits.size())
    made += kDigits[hash % kDigits.size()];
  id = made;
}

class MistralFamily : public MarkedFormat {
 public:
  using MarkedFormat::MarkedFormat;

  std::string_view name() const override { return "mistral"; }

  void PrepareChat(Json& variables, const TemplateGaps& /*gaps*/) const override {
    ForEachOldCall(variables, [](Json& call) { ShortenId(call["id"]); });
    for (Json& message : variables["messages"]) {
      if (message["role"] == "tool") ShortenId(message["tool_call_id"]);
    }
  }
};

class Mistral final : public MistralFamily {
 public:
  Mistral()
      : MistralFamily({.open = "[TOOL_CALLS]", .tokens = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"}}) {
  }

  bool Detect(std::string_view source) const override {
    return Mentions(source, layout().open) && Mentions(source, "[ARGS]");
  }

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const override {
    return std::make_unique<NamedJsonCall>("[ARGS]", "[CALL_ID]");
  }

 private:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override {
    return NameAndArgumentsGrammar(demand, R"(("[CALL_ID]" [0-9A-Za-z]{9})? "[ARGS]")",
                                   kJsonArguments, writer);
  }
};

class MistralList final : public MistralFamily {
 public:
  // SentencePiece models write a space before the list.
  MistralList()
      : MistralFamily({.open = "[TOOL_CALLS]",
                       .first = "[",
                       .next = ", ",
                       .close = "]",
                       .again = ",",
                       .ends = {"]"},
                       .has_loose_space = true,
                       .tokens = {"[TOOL_CALLS]"}}) {}

  bool Detect(std::string_view source) const override { return Mentions(source, layout().open); }

  // Its templates drop text beside a call, and count a turn of its own as the answer, after which
  // they refuse the real one. So it follows the first result.
  void PrepareChat(Json& variables, const TemplateGaps& gaps) const override {
    MistralFamily::PrepareChat(variables, gaps);
    Json& messages = variables["messages"];
    for (size_t i = 0; i + 1 < messages.size(); ++i) {
      const std::string text = messages[i].value("content", "");
      if (!messages[i].contains("tool_calls") || messages[i + 1]["role"] != "tool" ||
          Trim(text).empty())
        continue;
      messages[i]["content"] = "";
      messages[i + 1]["content"].get_ref<std::string&>() += "\n\nWith the call, you wrote: " + text;
    }
  }

  std::unique_ptr<CallReader> NewReader(const ReplySyntax& /*syntax*/) const override {
    return std::make_unique<JsonCall>(JsonCall::Rules{.has_id = true});
  }

 private:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override {
    return JsonCallGrammar(demand, "arguments", writer, R"((", \"id\": \"" [0-9A-Za-z]{9} "\"")?)");
  }
};

}  // namespace

const ToolFormat& MistralFormat() {
  static const Mistral kFormat;
  return kFormat;
}

const ToolFormat& MistralListFormat() {
  static const MistralList kFormat;
  return kFormat;
}

}  // namespace kvkeep
