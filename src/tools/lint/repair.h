// A repair learns from a whole log, and can then rewrite any of its requests so that stable parts
// come first. It only suspects: what a rewrite is worth is measured on the rewritten prompts.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "lib/json/json.h"
#include "tools/lint/lint.h"

namespace kvkeep::lint {

// One request's case of a suspected fault.
struct Occurrence {
  uint64_t site = 0;  // The same in every request that has the fault.
  int32_t grade = 0;  // Parts of a site that are judged apart. The higher, the more doubtful.
  Kind kind = Kind::kVariableText;
  std::string field;
  std::optional<int64_t> character;
  std::string_view text;  // For the length of the call.
};

// Answers whether to repair it.
using ShouldRepair = std::function<bool(const Occurrence&)>;

struct LoggedRequest {
  size_t index = 0;    // Counts the calls of Learn.
  uint64_t scope = 0;  // Requests share a cache only if this is equal.
  Json& body;          // One that the server accepts.
};

class Repair {
 public:
  virtual ~Repair() = default;

  // Is called for each request in order, before any call of Apply, and changes nothing.
  virtual void Learn(const LoggedRequest& request) = 0;
  virtual void Apply(const LoggedRequest& request, const ShouldRepair& should_repair) const = 0;
};

// To be applied in this order.
std::unique_ptr<Repair> MakeHistoryRepair();  // Puts back earlier turns as they were first sent.
std::unique_ptr<Repair> MakeTextRepair();     // Moves text behind any that more requests have.
std::unique_ptr<Repair> MakeToolRepair();     // Gives tools, and their keys, one order.

// Whether text that varies is a timestamp, an id, a document or something else.
Kind KindOfText(std::string_view text);

}  // namespace kvkeep::lint
