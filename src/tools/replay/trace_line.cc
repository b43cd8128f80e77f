#include "tools/replay/trace_line.h"

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "lib/base/digest.h"

namespace kvkeep {
namespace {

using LineJson = nlohmann::json;

constexpr int kNewestLogVersion = 1;
constexpr int kMaxLineDepth = 32;
constexpr double kMaxTimestamp = 1e15;
constexpr double kMaxBlockBytes = 0x1p36;

// Reads members, and keeps the first fault among them.
class Members {
 public:
  const Status& status() const { return status_; }

  void Reject(std::string problem) {
    if (status_) status_ = Fail(ErrorCode::kInvalidArgument, std::move(problem));
  }

  double Number(const LineJson& object, const char* name, double min, double max) {
    const LineJson& value = Get(object, name);
    if (value.is_number() && value >= min && value <= max) return value;
    Reject(fmt::format("has a '{}' that is not a number from {} to {}", name, min, max));
    return 0;
  }

  int32_t Integer(const LineJson& object, const char* name, int32_t min = 0) {
    const double number = Number(object, name, min, INT32_MAX);
    if (number != std::floor(number)) Reject(fmt::format("has a '{}' with a fraction", name));
    return static_cast<int32_t>(number);
  }

  const LineJson::array_t& Array(const LineJson& object, const char* name) {
    static const LineJson::array_t none;
    const LineJson& value = Get(object, name);
    if (value.is_array()) return value.get_ref<const LineJson::array_t&>();
    Reject(fmt::format("has a '{}' that is not an array", name));
    return none;
  }

  std::vector<uint64_t> Ids(const LineJson& object, const char* name) {
    std::vector<uint64_t> ids;
    for (const LineJson& id : Array(object, name)) ids.push_back(Id(id, name));
    return ids;
  }

 private:
  const LineJson& Get(const LineJson& object, const char* name) {
    static const LineJson absent;
    if (const auto member = object.find(name); member != object.end()) return *member;
    Reject(fmt::format("has no '{}'", name));
    return absent;
  }

  uint64_t Id(const LineJson& id, const char* name) {
    if (id.is_number_integer()) return id;
    if (id.is_string()) {
      return DigestHash()(Hasher().Add("id", id.get_ref<const std::string&>()).Finish());
    }
    // Beyond 2^53, different ids would be read as one.
    const double number = id.is_number() ? id.get<double>() : NAN;
    if (number == std::floor(number) && std::abs(number) < 0x1p53) {
      return static_cast<int64_t>(number);
    }
    Reject(fmt::format("has an id in '{}' that is neither a 64-bit integer nor a string", name));
    return 0;
  }

  Status status_;
};

bool HasValue(const LineJson& json, const char* name) {
  return json.contains(name) && !json[name].is_null();
}

bool HasMember(const LineJson& json, const char* name, const LineJson& value) {
  return json.contains(name) && json[name] == value;
}

TraceLine ReadMooncakeLine(const LineJson& json, Members& members) {
  // Alibaba's Bailian traces have the same members and more, but count in seconds.
  const double units_per_second = json.contains("parent_chat_id") ? 1 : 1000;
  return {.seconds = members.Number(json, "timestamp", 0, kMaxTimestamp) / units_per_second,
          .prompts = {{.input_tokens = members.Integer(json, "input_length"),
                       .output_tokens = members.Integer(json, "output_length"),
                       .ids = members.Ids(json, "hash_ids")}}};
}

TraceLine ReadLogLine(const LineJson& json, Members& members) {
  TraceLine line{.from_request_log = true};
  if (const int32_t version = members.Integer(json, "version"); version > kNewestLogVersion) {
    members.Reject(
        fmt::format("is of version {} of the request log, and this kvkeep reads up to {}", version,
                    kNewestLogVersion));
  }
  if (!json.contains("prompts")) return line;
  line.seconds = members.Number(json, "received_at", 0, kMaxTimestamp);
  line.block_tokens = members.Integer(json, "block_size", 1);
  line.priority = members.Integer(json, "priority", INT32_MIN);
  if (HasValue(json, "block_bytes")) {
    line.block_bytes = std::llround(members.Number(json, "block_bytes", 1, kMaxBlockBytes));
  }
  if (HasValue(json, "ttft_seconds")) {
    line.ttft_seconds = members.Number(json, "ttft_seconds", 0, kMaxTimestamp);
  }
  for (const LineJson& prompt : members.Array(json, "prompts")) {
    line.prompts.push_back({.input_tokens = members.Integer(prompt, "prompt_tokens"),
                            .output_tokens = members.Integer(prompt, "completion_tokens"),
                            .ids = members.Ids(prompt, "block_ids")});
  }
  return line;
}

struct TooDeep {};

Result<LineJson> ParseLineJson(std::string_view text) {
  // The library takes a NUL for the end of its input, and would ignore what follows.
  if (text.find('\0') != std::string_view::npos) {
    return Fail(ErrorCode::kInvalidArgument,
                "has a NUL byte: a trace must be uncompressed text, in UTF-8");
  }
  try {
    return LineJson::parse(text, [](int depth, LineJson::parse_event_t, const LineJson&) {
      if (depth > kMaxLineDepth) throw TooDeep();
      return true;
    });
  } catch (const TooDeep&) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("is nested deeper than the limit of {} levels", kMaxLineDepth));
  } catch (const LineJson::parse_error& error) {
    return Fail(ErrorCode::kInvalidArgument,
                fmt::format("is not valid JSON near byte {}: a trace has one object on each line",
                            error.byte));
  } catch (const LineJson::out_of_range&) {
    return Fail(ErrorCode::kInvalidArgument, "has a number that is too large");
  }
}

}  // namespace

Result<TraceLine> ParseTraceLine(std::string_view text) {
  const Result<LineJson> json = ParseLineJson(text);
  if (!json) return Fail(json.error());
  if (!json->is_object()) {
    return Fail(ErrorCode::kInvalidArgument, "is not an object: a trace has one on each line");
  }
  Members members;
  const bool from_log = json->contains("received_at") && !json->contains("hash_ids");
  TraceLine line = from_log ? ReadLogLine(*json, members) : ReadMooncakeLine(*json, members);
  if (!members.status()) return Fail(members.status().error());
  if (HasMember(*json, "finish_reason", "tool_calls") ||
      HasMember(*json, "ends_in_tool_call", true)) {
    line.ending = ReplyEnding::kToolCall;
  }
  return line;
}

}  // namespace kvkeep
