// The grammar of a call's arguments, in any format's spelling.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "server/chat/reply_grammar.h"

namespace kvkeep {

// An argument is: before_name NAME after_name VALUE padding value_end after_value.
struct ArgumentSpelling {
  enum class Values {
    kJson,    // The arguments are one JSON object.
    kPython,  // JSON, or one of Python's constants.
    kText,    // The same, but a string has no quotes and no escapes.
  };

  Values values = Values::kJson;
  std::string_view before_name;
  std::string_view after_name;
  std::string_view padding;
  std::string_view value_end;  // With kText, the mark that ends a string.
  std::string_view after_value;
  std::string_view separator;
};

inline constexpr ArgumentSpelling kJsonArguments = {
    .before_name = "\"", .after_name = "\": ", .separator = ", "};

// GBNF for the arguments of each tool in `demand`, by its name. It fails only for a strict one.
Result<std::map<std::string, std::string>> ArgumentGrammars(const ReplyDemand& demand,
                                                            const ArgumentSpelling& spelling,
                                                            GrammarWriter& writer);

// GBNF for the name of any of those tools, `after_name`, which is GBNF too, and its arguments.
Result<std::string> NameAndArgumentsGrammar(const ReplyDemand& demand, std::string_view after_name,
                                            const ArgumentSpelling& spelling,
                                            GrammarWriter& writer);

}  // namespace kvkeep
