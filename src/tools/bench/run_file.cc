#include "tools/bench/run_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "lib/base/files.h"

namespace kvkeep::bench {
namespace {

// An ordered object finds a key by a linear search and copies its values as it grows, so it is only
// for writing.
using Json = nlohmann::json;
using OrderedJson = nlohmann::ordered_json;

constexpr std::string_view kFormat = "kvkeep-bench";
constexpr int kVersion = 1;
constexpr size_t kMaxFileBytes = size_t{512} << 20;

// The format, stated once for both directions: `field(name, member)` for each member of `v`.
template <typename T, typename Visitor>
void ForEachField(T& v, const Visitor& field) {
  using Type = std::remove_const_t<T>;
  if constexpr (std::is_same_v<Type, Run>) {
    field("label", v.label);
    field("started_at", v.started_at);
    field("url", v.url);
    field("model", v.model);
    field("completions", v.uses_completions);
    field("ignore_eos", v.ignore_eos);
    field("interrupted", v.was_interrupted);
    field("workload", v.workload);
    field("sweep", v.sweep);
    field("cliff", v.cliff);
    field("steps", v.steps);
  } else if constexpr (std::is_same_v<Type, WorkloadSettings>) {
    field("kind", v.kind);
    field("prefix_tokens", v.prefix_tokens);
    field("question_tokens", v.question_tokens);
    field("output_tokens", v.output_tokens);
    field("turns", v.turns);
    field("seed", v.seed);
  } else if constexpr (std::is_same_v<Type, Cliff>) {
    field("before", v.before);
    field("after", v.after);
  } else if constexpr (std::is_same_v<Type, Step>) {
    field("load", v.load);
    field("summary", v.summary);
    field("requests", v.samples);
  } else if constexpr (std::is_same_v<Type, Load>) {
    field("requests", v.requests);
    field("working_set", v.working_set);
    field("concurrency", v.concurrency);
    field("rate", v.rate);
  } else if constexpr (std::is_same_v<Type, Summary>) {
    field("succeeded", v.succeeded);
    field("failed", v.failed);
    field("failures", v.failures);
    field("duration_s", v.duration_s);
    field("ttft_ms", v.ttft_ms);
    field("token_gap_ms", v.token_gap_ms);
    field("requests_per_s", v.requests_per_s);
    field("prompt_tokens_per_s", v.prompt_tokens_per_s);
    field("output_tokens_per_s", v.output_tokens_per_s);
    field("usage", v.usage);
    field("cached_share", v.cached_share);
    field("warm_cached_share", v.warm_cached_share);
  } else if constexpr (std::is_same_v<Type, FailureCount>) {
    field("cause", v.cause);
    field("count", v.count);
    field("message", v.message);
  } else if constexpr (std::is_same_v<Type, Latencies>) {
    field("cold", v.cold);
    field("warm", v.warm);
    field("all", v.all);
  } else if constexpr (std::is_same_v<Type, Percentiles>) {
    field("count", v.count);
    field("p50", v.p50);
    field("p95", v.p95);
    field("p99", v.p99);
  } else if constexpr (std::is_same_v<Type, Usage>) {
    field("prompt_tokens", v.prompt_tokens);
    field("cached_tokens", v.cached_tokens);
    field("output_tokens", v.output_tokens);
  } else {
    field("due_ms", v.due_ms);
    field("sent_ms", v.sent_ms);
    field("ttft_ms", v.ttft_ms);
    field("total_ms", v.total_ms);
    field("warm", v.is_warm);
    field("usage", v.usage);
    field("failure", v.failure);
  }
}

const auto& NamesOf(WorkloadKind /*kind*/) { return kWorkloadNames; }
const auto& NamesOf(SweepKind /*kind*/) { return kSweepNames; }

template <typename T>
concept Optional = std::is_same_v<T, std::optional<typename T::value_type>>;
template <typename T>
concept Vector = std::is_same_v<T, std::vector<typename T::value_type>>;

template <typename T>
OrderedJson Write(const T& value) {
  if constexpr (Optional<T>) {
    return value ? Write(*value) : OrderedJson();
  } else if constexpr (Vector<T>) {
    OrderedJson array = OrderedJson::array();
    for (const auto& item : value) array.push_back(Write(item));
    return array;
  } else if constexpr (std::is_enum_v<T>) {
    return NamesOf(value)[static_cast<size_t>(value)];
  } else if constexpr (std::is_floating_point_v<T>) {
    // To six decimals, which keeps the file short.
    return std::round(value * 1e6) / 1e6;
  } else if constexpr (std::is_aggregate_v<T>) {
    OrderedJson object;
    ForEachField(value, [&](const char* name, const auto& field) { object[name] = Write(field); });
    return object;
  } else {
    return value;
  }
}

// Throws, to unwind the descent below. ParseRun catches it.
void Require(bool condition, std::string_view path, std::string_view complaint) {
  if (!condition) throw std::invalid_argument(fmt::format("{} {}", path, complaint));
}

template <typename T>
T ReadScalar(const Json& json, const std::string& path) {
  if constexpr (std::is_enum_v<T>) {
    const auto& names = NamesOf(T{});
    const auto found = std::ranges::find(names, ReadScalar<std::string>(json, path));
    Require(found != names.end(), path, "has an unknown value");
    return static_cast<T>(found - names.begin());
  } else if constexpr (std::is_same_v<T, std::string>) {
    Require(json.is_string(), path, "must be a string");
  } else if constexpr (std::is_same_v<T, bool>) {
    Require(json.is_boolean(), path, "must be true or false");
  } else {
    Require(json.is_number(), path, "must be a number");
    const double number = json;
    constexpr double kMax = std::is_same_v<T, int32_t> ? INT32_MAX : 1e15;
    Require(number >= 0 && number <= kMax && static_cast<T>(number) == number, path,
            "is out of range");
  }
  return json.get<T>();
}

template <typename T>
// `path` is the value's place in the file, for errors. Only an optional field may be missing.
void Read(const Json& json, const std::string& path, T& value) {
  if constexpr (Optional<T>) {
    if (!json.is_null()) Read(json, path, value.emplace());
  } else if constexpr (Vector<T>) {
    Require(json.is_array(), path, "must be an array");
    for (size_t i = 0; i < json.size(); ++i) {
      Read(json[i], fmt::format("{}[{}]", path, i), value.emplace_back());
    }
  } else if constexpr (std::is_aggregate_v<T>) {
    Require(json.is_object(), path, "must be an object");
    ForEachField(value, [&](const char* name, auto& field) {
      const std::string inner = path + "." + name;
      const auto found = json.find(name);
      if (found != json.end()) return Read(*found, inner, field);
      Require(Optional<std::decay_t<decltype(field)>>, inner, "is missing");
    });
  } else {
    value = ReadScalar<T>(json, path);
  }
}

}  // namespace

std::string ToJson(const Run& run) {
  OrderedJson json = {{"format", kFormat}, {"version", kVersion}};
  json.update(Write(run));
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

Result<Run> ParseRun(std::string_view text) try {
  const Json json = Json::parse(text);
  Require(json.is_object() && json.contains("format") && json["format"] == kFormat, "it is not",
          "a run saved by kvkeep bench --json");
  Require(json.contains("version") && json["version"] == kVersion, ".version",
          fmt::format("is not {}, which is the one that this kvkeep reads", kVersion));
  Run run;
  Read(json, "", run);
  Require(!run.steps.empty(), ".steps", "is empty");
  Require(run.sweep != SweepKind::kNone || run.steps.size() == 1, ".steps",
          "must have one step, since there is no sweep");
  return run;
} catch (const std::invalid_argument& error) {
  return Fail(ErrorCode::kInvalidArgument, error.what());
} catch (const Json::exception& error) {
  std::string_view message = error.what();
  message = message.substr(0, message.find("; last read"));  // Which may be any bytes at all.
  message.remove_prefix(message.find(' ') + 1);
  return Fail(ErrorCode::kInvalidArgument, fmt::format("it is not UTF-8 JSON: {:.200}", message));
}

Result<Run> ReadRun(const std::filesystem::path& path) {
  const auto fail = [&](ErrorCode code, std::string_view cause) {
    return Fail(code, fmt::format("cannot read {}: {}", path.string(), cause));
  };
  const Result<std::string> text = ReadSmallFile(path, kMaxFileBytes);
  if (!text && text.error().code == ErrorCode::kIo) return Fail(text.error());
  if (!text) return fail(ErrorCode::kIo, "it is larger than 512 MiB");
  Result<Run> run = ParseRun(*text);
  if (!run) return fail(run.error().code, run.error().message);
  return run;
}

}  // namespace kvkeep::bench
