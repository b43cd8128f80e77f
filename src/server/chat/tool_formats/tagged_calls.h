// What the formats share that put each argument between tags. A string is written as it is, and any
// other value as JSON, so only the tool's schema tells 42 from "42".
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/chat/tool_formats/argument_grammar.h"
#include "server/chat/tool_formats/marked_format.h"

namespace kvkeep {

// A CALL is: NAME after_name ARGUMENTS end.
struct CallTags {
  std::string_view after_name;
  ArgumentSpelling arguments;
  // The tags that `arguments.after_name` has. The second may be empty.
  std::string_view key_end;
  std::string_view value_start;
  std::string_view end;
};

class TaggedFormat : public MarkedFormat {
 public:
  TaggedFormat(CallLayout layout, const CallTags& tags)
      : MarkedFormat(std::move(layout)), tags_(tags) {}

  std::vector<ArgumentType> ArgumentTypes(const ReplyDemand& demand) const override;
  std::unique_ptr<CallReader> NewReader(const ReplySyntax& syntax) const override;

  // Their templates go through an old call's arguments, and fail on any that are not an object.
  void AdaptChat(Json& variables) const override;

 protected:
  Result<std::string> CallGrammar(const ReplyDemand& demand, GrammarWriter& writer) const override;

 private:
  const CallTags tags_;
};

}  // namespace kvkeep
