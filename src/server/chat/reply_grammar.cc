#include "server/chat/reply_grammar.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "server/grammar/gbnf.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxQuickWidth = 64;
constexpr size_t kClassBytesPerWidth = 256;

// The schemas' rules, and those of the outlines that stand in for some.
struct Schemas {
  SchemaGrammar whole{"s"};
  SchemaGrammar outlines{"o"};
  int64_t names_width = 0;
};

// An object's required members, and the types of those that it lists.
Json OutlineOf(const Json& schema) {
  Json outline = {{"type", "object"}};
  if (schema.contains("required")) outline["required"] = schema["required"];
  const auto listed = schema.find("properties");
  if (listed == schema.end() || !listed->is_object()) return outline;
  auto& properties = (outline["properties"] = Json::object()).get_ref<Json::object_t&>();
  for (const auto& [name, value] : listed->items()) {
    Json type = Json::object();
    if (value.contains("type")) type["type"] = value["type"];
    properties.emplace_back(name, std::move(type));  // The keys differ, so no search is needed.
  }
  return outline;
}

// The model sees a tool's schema in its prompt, so for one that is not strict an outline will do.
Result<std::string> Arguments(const JsonSchema& parameters, Schemas& schemas) {
  Result<std::string> rule = schemas.whole.Add(parameters, /*must_be_object=*/true);
  if (rule || parameters.strict) return rule;
  const Json outline = OutlineOf(*parameters.schema);
  return schemas.outlines.Add({&outline, parameters.path}, /*must_be_object=*/true);
}

// libllama tries each stack in turn, and each range of a class, which is written with no space.
bool IsSlow(std::string_view gbnf, int64_t width) {
  size_t longest = 0;
  size_t run = 0;
  for (const char byte : gbnf) {
    run = byte == ' ' || byte == '\n' ? 0 : run + 1;
    longest = std::max(longest, run);
  }
  return width * static_cast<int64_t>(1 + longest / kClassBytesPerWidth) > kMaxQuickWidth;
}

// Any text without `mark`, whose first character occurs in it only once.
std::string TextWithout(std::string_view mark, Gbnf& gbnf) {
  std::vector<std::string> after(mark.size());  // [how much of the mark has just come]
  for (std::string& name : after) name = gbnf.NewName();
  const auto first = static_cast<char32_t>(mark[0]);
  for (size_t i = 0; i < mark.size(); ++i) {
    const auto next = static_cast<char32_t>(mark[i]);
    std::string body = fmt::format(R"("" | {} {} | {} {})",
                                   GbnfClass(Complement(Normalize({{first, first}, {next, next}}))),
                                   after[0], GbnfLiteral(mark.substr(0, 1)), after[1]);
    if (i > 0 && i + 1 < mark.size()) {
      body += fmt::format(" | {} {}", GbnfLiteral(mark.substr(i, 1)), after[i + 1]);
    }
    gbnf.Define(after[i], body);
  }
  return after[0];
}

std::string Prose(const ReplySyntax& syntax, Gbnf& gbnf) {
  if (syntax.tool_format == ToolFormat::kHermes) return TextWithout(kCallOpen, gbnf);
  // Anything that opens neither an object nor a mark.
  const std::string others =
      GbnfClass(Complement({{'\t', '\n'}, {'\r', '\r'}, {' ', ' '}, {'<', '<'}, {'{', '{'}}));
  return gbnf.Rule(fmt::format(R"([ \t\r\n]* (({} | "<" [^|t]) .*)?)", others));
}

Result<std::string> Calls(const ReplySyntax& syntax, const ReplyDemand& demand, Schemas& schemas,
                          Gbnf& gbnf) {
  const bool hermes = syntax.tool_format == ToolFormat::kHermes;
  std::map<std::string, std::string> arguments_by_head;
  // The strict ones go first, so that the others do not use up the limits.
  for (const bool strict : {true, false}) {
    for (const auto& [name, parameters] : demand.tools) {
      if (parameters.strict != strict) continue;
      const bool followed = strict || demand.calls == ReplyDemand::Calls::kRequired;
      Result<std::string> rule = Arguments(followed ? parameters : JsonSchema{}, schemas);
      if (!rule) return rule;
      arguments_by_head[fmt::format(R"({{"name": "{}", "{}": )", name,
                                    hermes ? "arguments" : "parameters")] = *rule;
    }
  }
  const GbnfTerm heads = gbnf.OneOf(arguments_by_head);
  schemas.names_width = heads.width;
  const std::string object = heads.text + R"( "}")";
  if (!hermes) return gbnf.Rule(GbnfLiteral(kPythonTag) + "? " + object);
  const std::string call = gbnf.Rule(fmt::format(R"({} "\n" {} "\n" {})", GbnfLiteral(kCallOpen),
                                                 object, GbnfLiteral(kCallClose)));
  return demand.single_call ? call : gbnf.Rule(fmt::format(R"({0} ("\n" {0})*)", call));
}

std::string Reasoning(const ReplySyntax& syntax, Gbnf& gbnf) {
  if (syntax.reasoning == ReplySyntax::Reasoning::kNone) return R"("")";
  std::string rest = fmt::format(R"({} {} "\n"{{0,2}})", TextWithout(kReasoningClose, gbnf),
                                 GbnfLiteral(kReasoningClose));
  if (syntax.reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) return rest;
  return fmt::format("({} {})?", GbnfLiteral(kReasoningOpen), rest);
}

}  // namespace

bool ReplyDemand::NeedsGrammar() const {
  if (json || only_these_tools) return true;
  if (calls != Calls::kAllowed) return !tools.empty();
  return std::ranges::any_of(tools, [](const auto& tool) { return tool.second.strict; });
}

Result<Grammar> ReplyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand) {
  Gbnf gbnf("r");
  Schemas schemas;
  std::vector<std::string> bodies;
  std::string before_calls;
  if (demand.calls != ReplyDemand::Calls::kRequired) {
    Result<std::string> text = demand.json
                                   ? schemas.whole.Add(*demand.json, /*must_be_object=*/false)
                                   : Prose(syntax, gbnf);
    if (!text) return Fail(text.error());
    bodies.push_back(*text);
    if (!demand.json && syntax.tool_format == ToolFormat::kHermes) before_calls = *text + " ";
  }
  if (demand.calls != ReplyDemand::Calls::kNone) {
    Result<std::string> calls = Calls(syntax, demand, schemas, gbnf);
    if (!calls) return Fail(calls.error());
    bodies.push_back(before_calls + *calls);
  }
  gbnf.Define("root", fmt::format("{} ({})", Reasoning(syntax, gbnf), fmt::join(bodies, " | ")));
  Grammar grammar{gbnf.text() + schemas.whole.rules() + schemas.outlines.rules()};
  grammar.is_slow =
      IsSlow(grammar.gbnf,
             std::max({schemas.whole.width(), schemas.outlines.width(), schemas.names_width}));
  return grammar;
}

}  // namespace kvkeep
