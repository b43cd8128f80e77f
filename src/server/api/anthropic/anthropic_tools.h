// The `tools` of a request. One with `defer_loading` is not among those that the template lists.
// The model reads of it where a `tool_reference` names it, so loading it changes nothing before
// that.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "lib/json/field.h"
#include "lib/json/json.h"

namespace kvkeep::anthropic {

class ToolList {
 public:
  explicit ToolList(std::vector<Field> tools);

  // Those that the template gets: as they were sent, and then as it takes them.
  const std::vector<Field>& listed() const { return listed_; }
  std::vector<Json> TakeDefinitions();

  // The text for a `tool_reference`. Only the first has the definition, so the prompt is no larger
  // than the request.
  std::string Load(const Field& name);

 private:
  std::vector<Field> listed_;
  std::vector<Json> definitions_;
  std::map<std::string, std::string> unseen_;  // By name. Empty once the model has the definition.
};

}  // namespace kvkeep::anthropic
