#include "server/chat/reply_grammar.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "server/chat/reasoning_format.h"
#include "server/chat/tool_formats/tool_format.h"
#include "server/chat/tool_formats/tool_parameters.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr int64_t kMaxQuickWidth = 64;
constexpr size_t kClassBytesPerWidth = 256;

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

Result<Grammar> LazyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand) {
  GrammarWriter writer;
  return syntax.tool_format->Triggers(demand, writer).map([&](std::vector<Trigger> triggers) {
    Grammar grammar = writer.Finish();
    grammar.triggers = std::move(triggers);
    return grammar;
  });
}

// Whatever is not said of the text concerns tools, so the syntax then has a format.
Result<Grammar> WholeGrammar(const ReplySyntax& syntax, const ReplyDemand& demand) {
  GrammarWriter writer;
  std::string reasoning;
  std::string head;
  if (syntax.reasoning != ReplySyntax::Reasoning::kNone) {
    reasoning = syntax.reasoning_format->ReasoningGrammar(syntax, writer);
    head = syntax.reasoning_format->AnswerHeadGrammar();
  }
  std::vector<std::string> answers;
  std::string text;
  if (demand.calls != ReplyDemand::Calls::kRequired) {
    if (!demand.json && !demand.text) text = syntax.tool_format->TextGrammar(writer);
    Result<std::string> answer = demand.json   ? writer.Value(*demand.json)
                                 : demand.text ? writer.Text(*demand.text)
                                               : text;
    if (!answer) return Fail(answer.error());
    answers.push_back(head + " " + *answer);
  }
  if (demand.calls != ReplyDemand::Calls::kNone) {
    Result<std::string> calls = syntax.tool_format->CallsGrammar(demand, text, writer);
    if (!calls) return Fail(calls.error());
    answers.push_back(*calls);
  }
  return writer.Finish(fmt::format("{} ({})", reasoning, fmt::join(answers, " | ")));
}

}  // namespace

bool ReplyDemand::NeedsGrammar() const {
  if (json || text || only_these_tools) return true;
  if (calls != Calls::kAllowed) return !tools.empty();
  return std::ranges::any_of(tools, [](const auto& tool) { return tool.second.strict; });
}

std::string GrammarWriter::OneOf(const std::map<std::string, std::string>& terms_by_text) {
  const GbnfTerm term = gbnf_.OneOf(terms_by_text);
  width_ = std::max(width_, term.width);
  return term.text;
}

std::string GrammarWriter::TextWithout(std::string_view mark) {
  std::string& rule = texts_by_mark_[std::string(mark)];
  if (!rule.empty()) return rule;
  std::u32string characters;
  while (!mark.empty()) characters += TakeCharacter(mark);
  std::vector<std::string> after(characters.size());  // [how much of the mark has just come]
  for (std::string& name : after) name = gbnf_.NewName();
  const char32_t first = characters[0];
  for (size_t i = 0; i < characters.size(); ++i) {
    const char32_t next = characters[i];
    std::string body = fmt::format(R"("" | {} {} | {} {})",
                                   GbnfClass(Complement(Normalize({{first, first}, {next, next}}))),
                                   after[0], GbnfClass({{first, first}}), after[1]);
    if (i > 0 && i + 1 < characters.size()) {
      body += fmt::format(" | {} {}", GbnfClass({{next, next}}), after[i + 1]);
    }
    gbnf_.Define(after[i], body);
  }
  return rule = after[0];
}

Result<std::string> GrammarWriter::Text(const TextForm& form) {
  return AddTextForm(form, gbnf_).map([&](const GbnfTerm& term) {
    width_ = std::max(width_, term.width);
    return term.text;
  });
}

Result<std::string> GrammarWriter::Value(const JsonSchema& schema) {
  return schemas_.Add(schema, /*must_be_object=*/false);
}

// The model sees a tool's schema in its prompt, so for one that is not strict an outline will do.
Result<std::string> GrammarWriter::Arguments(const JsonSchema& parameters) {
  Result<std::string> rule = schemas_.Add(parameters, /*must_be_object=*/true);
  if (rule || parameters.strict) return rule;
  Json outline = OutlineOf(*parameters.schema);
  outline["type"] = "object";
  rule = outlines_.Add({&outline, parameters.path}, /*must_be_object=*/true);
  return rule ? rule : outlines_.Add({}, /*must_be_object=*/true);
}

Result<std::string> GrammarWriter::Argument(const JsonSchema& schema, JsonTypes types) {
  if (schema.schema != nullptr) {
    std::string& known =
        rules_by_schema_[fmt::format("{}{}", schema.strict, ToText(*schema.schema))];
    if (!known.empty()) return known;
    Result<std::string> rule = Value(schema);
    if (rule) known = *rule;
    if (rule || schema.strict) return rule;
  }
  std::string& known = rules_by_types_[types];
  if (!known.empty()) return known;
  const Json outline = SchemaOfTypes(types);
  return types_.Add({&outline}, /*must_be_object=*/false).map([&](const std::string& rule) {
    return known = rule;
  });
}

Grammar GrammarWriter::Finish(std::string_view root) {
  if (!root.empty()) gbnf_.Define("root", root);
  const std::string outlines = outlines_.rules() + types_.rules();
  Grammar grammar{gbnf_.text() + schemas_.rules(/*has_other_json=*/!outlines.empty()) + outlines};
  grammar.is_slow = IsSlow(grammar.gbnf, std::max({schemas_.width(), outlines_.width(), width_}));
  return grammar;
}

Result<Grammar> ReplyGrammar(const ReplySyntax& syntax, const ReplyDemand& demand,
                             size_t max_bytes) {
  const auto write = demand.NeedsGrammar() ? WholeGrammar : LazyGrammar;
  Result<Grammar> grammar = write(syntax, demand);
  if (!grammar || grammar->gbnf.size() <= max_bytes ||
      demand.calls != ReplyDemand::Calls::kAllowed) {
    return grammar;
  }
  ReplyDemand least = demand;
  for (auto& [name, parameters] : least.tools) {
    if (!parameters.strict) parameters.schema = nullptr;
  }
  return write(syntax, least);
}

}  // namespace kvkeep
