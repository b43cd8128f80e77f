#include "server/chat/tool_formats/argument_grammar.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "server/chat/tool_formats/tool_parameters.h"

namespace kvkeep {
namespace {

// For all of a request's tools. The schema compiler has limits of its own.
constexpr int64_t kMaxExtractedValues = 1 << 17;
constexpr int64_t kMaxListBytes = 1 << 18;
constexpr int64_t kRuleBytesPerName = 32;

// Writes lists of arguments. The required ones come in the schema's order. The others may come
// anywhere among them: a model that thinks of one late would otherwise have to do without it.
class ListWriter {
 public:
  ListWriter(const ReplyDemand& demand, const ArgumentSpelling& spelling, GrammarWriter& writer)
      : is_forced_(demand.calls == ReplyDemand::Calls::kRequired),
        spelling_(spelling),
        writer_(writer) {}

  Result<std::string> Write(const JsonSchema& schema) {
    const bool is_json = spelling_.values == ArgumentSpelling::Values::kJson;
    if (is_json && (schema.strict || is_forced_)) return writer_.Arguments(schema);
    ToolParameters parameters(schema);
    if (is_json && !parameters.lists_properties()) {
      if (schema.schema == nullptr) return writer_.Arguments(schema);
      Json opened = *schema.schema;
      OpenExtensibleObjects(opened);
      return writer_.Arguments({&opened, schema.path});
    }
    if (schema.strict && !parameters.other_keyword().empty()) {
      return Refuse(schema.path + "." + parameters.other_keyword(),
                    "cannot be enforced in this model's format of calls");
    }
    if (!Afford(parameters)) {
      if (schema.strict) return Refuse(schema.path, "has too many properties to be enforced");
      return Write({});
    }
    return List(schema, parameters).map([&](const std::string& list) {
      return writer_.Rule(is_json ? fmt::format(R"("{{" {} "}}")", list) : list);
    });
  }

 private:
  static tl::unexpected<Error> Refuse(const std::string& path, std::string_view problem) {
    return Fail(ErrorCode::kUnsupported, fmt::format("'{}' {}.", path, problem), path);
  }

  bool Afford(const ToolParameters& parameters) {
    int64_t bytes = 0;
    for (const ToolParameter& parameter : parameters.list()) {
      bytes += std::ssize(parameter.name) + kRuleBytesPerName;
      for (const std::string_view text : parameter.listed_strings)
        bytes += std::ssize(text) + kRuleBytesPerName;
    }
    if (bytes > list_bytes_left_) return false;
    list_bytes_left_ -= bytes;
    return true;
  }

  Result<std::string> List(const JsonSchema& schema, ToolParameters& parameters) {
    std::vector<std::string> required;
    std::map<std::string, std::string> optional;
    for (const ToolParameter& parameter : parameters.list()) {
      const std::string head =
          fmt::format("{}{}{}", spelling_.before_name, Spell(parameter.name), spelling_.after_name);
      std::optional<Json> own = parameters.Extract(parameter, extracted_values_left_);
      if (own && !schema.strict) OpenExtensibleObjects(*own);
      const std::string path = schema.path + ".properties." + parameter.name;
      if (schema.strict &&
          (!own || parameter.name.find(spelling_.after_name[0]) != std::string::npos)) {
        return Refuse(path, "cannot be enforced in this model's format of calls");
      }
      Result<std::string> value = Value(parameter, {own ? &*own : nullptr, path, schema.strict});
      if (!value) return value;
      if (parameter.is_required) {
        required.push_back(GbnfLiteral(head) + " " + *value);
      } else {
        optional[head] = *value;
      }
    }
    std::vector<std::string> others;
    if (!optional.empty()) others.push_back(writer_.OneOf(optional));
    // An argument of any name could stand for a listed one, and so escape its schema.
    if (parameters.takes_others() && !schema.strict) {
      Result<std::string> any = AnyArgument();
      if (!any) return any;
      others.push_back(*any);
    }
    return Interleave(required,
                      others.empty() ? "" : writer_.Rule(fmt::to_string(fmt::join(others, " | "))));
  }

  std::string Interleave(const std::vector<std::string>& required, const std::string& other) {
    const std::string separator = GbnfLiteral(spelling_.separator);
    const std::string after =
        other.empty() ? "" : writer_.Rule(fmt::format("({} {})*", separator, other));
    if (required.empty()) return other.empty() ? R"("")" : fmt::format("({} {})?", other, after);
    const std::string before = other.empty() ? "" : fmt::format("({} {})*", other, separator);
    return fmt::format("{} {} {}", before,
                       fmt::join(required, fmt::format(" {} {} ", after, separator)), after);
  }

  std::string Spell(const std::string& name) const {
    if (spelling_.values != ArgumentSpelling::Values::kJson) return name;
    const std::string quoted = ToText(name);
    return quoted.substr(1, quoted.size() - 2);
  }

  Result<std::string> AnyArgument() {
    const ToolParameter any{.types = kEveryType, .takes_other_strings = true};
    return Value(any, {}).map([&](const std::string& value) {
      return fmt::format(R"({} [^\x00-\x1F"'\\<>=(),]{{1,64}} {} {})",
                         GbnfLiteral(spelling_.before_name), GbnfLiteral(spelling_.after_name),
                         value);
    });
  }

  // With all that follows it.
  Result<std::string> Value(const ToolParameter& parameter, const JsonSchema& schema) {
    using enum ArgumentSpelling::Values;
    const std::string end =
        GbnfLiteral(fmt::format("{}{}", spelling_.value_end, spelling_.after_value));
    std::vector<std::string> ways;
    if (spelling_.values == kText && parameter.IsWrittenAsText(schema.strict)) {
      if (parameter.takes_other_strings || (parameter.types & ~(kStringType | kNullType)) != 0) {
        return writer_.Rule(writer_.TextWithout(spelling_.value_end) + " " + end);
      }
      std::map<std::string, std::string> texts;
      for (const std::string_view text : parameter.listed_strings) {
        texts.try_emplace(std::string(text));
      }
      ways.push_back(writer_.OneOf(texts));
      if ((parameter.types & kNullType) != 0) ways.emplace_back(R"("null")");
    } else {
      Result<std::string> json = writer_.Argument(schema, parameter.types);
      if (!json || spelling_.values == kJson) return json;
      ways.push_back(*json);
    }
    // Under `strict`, a schema that could not be read may refuse them.
    const JsonTypes constants =
        schema.strict && parameter.types == kEveryType ? 0 : parameter.types;
    if ((constants & kNullType) != 0) ways.emplace_back(R"("None")");
    if ((constants & kBooleanType) != 0 && !parameter.lists_booleans) {
      ways.emplace_back(R"("True" | "False")");
    }
    return writer_.Rule(
        fmt::format("({}) {} {}", fmt::join(ways, " | "), GbnfLiteral(spelling_.padding), end));
  }

  const bool is_forced_;
  const ArgumentSpelling& spelling_;
  GrammarWriter& writer_;
  int64_t extracted_values_left_ = kMaxExtractedValues;
  int64_t list_bytes_left_ = kMaxListBytes;
};

}  // namespace

Result<std::map<std::string, std::string>> ArgumentGrammars(const ReplyDemand& demand,
                                                            const ArgumentSpelling& spelling,
                                                            GrammarWriter& writer) {
  ListWriter lists(demand, spelling, writer);
  std::map<std::string, std::string> rules;
  // The strict ones go first, so that the others do not use up the limits.
  for (const bool strict : {true, false}) {
    for (const auto& [name, parameters] : demand.tools) {
      if (parameters.strict != strict) continue;
      const Result<std::string> rule = lists.Write(parameters);
      if (!rule) return Fail(rule.error());
      rules[name] = *rule;
    }
  }
  return rules;
}

Result<std::string> NameAndArgumentsGrammar(const ReplyDemand& demand, std::string_view after_name,
                                            const ArgumentSpelling& spelling,
                                            GrammarWriter& writer) {
  return ArgumentGrammars(demand, spelling, writer)
      .map([&](std::map<std::string, std::string> rules) {
        const std::string after = writer.Rule(std::string(after_name));
        for (auto& [name, rule] : rules) rule = fmt::format("{} {}", after, rule);
        return writer.OneOf(rules);
      });
}

}  // namespace kvkeep
