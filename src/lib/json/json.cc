#include "lib/json/json.h"

#include <fmt/format.h>

#include <charconv>
#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

namespace kvkeep {
namespace {

// The library's own builder has no limits, and for ordered objects it searches all earlier keys
// for each new one and deeply copies the members whenever their vector grows.
class Builder final : public Json::json_sax_t {
 public:
  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(number_integer_t value) override { return Add(value); }
  bool number_unsigned(number_unsigned_t value) override { return Add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return Add(value); }
  bool string(string_t& value) override { return Add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool start_object(size_t /*size*/) override { return Open(); }

  bool key(string_t& name) override {
    Container& object = open_.back();
    object.next = object.indices.try_emplace(std::move(name), object.values.size()).first->second;
    return true;
  }

  bool end_array() override { return Add(Close().values); }

  bool end_object() override {
    Container object = Close();
    std::vector<const std::string*> names(object.values.size());
    for (const auto& [name, index] : object.indices) names[index] = &name;
    Json::object_t members;
    members.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      members.emplace_back(*names[i], std::move(object.values[i]));
    }
    return Add(std::move(members));
  }

  // The library's message quotes the input, which can be long and is the user's own.
  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    std::string_view cause = error.what();
    cause = cause.substr(0, std::min(cause.find("; last read"), cause.find(" parsing '")));
    cause.remove_prefix(cause.find("] ") + 2);
    return Refuse(fmt::format("is not valid JSON near byte {} ({})", position, cause));
  }

  Result<Json> Finish(std::string_view subject) {
    if (!problem_.empty()) {
      return Fail(ErrorCode::kInvalidArgument, fmt::format("{} {}.", subject, problem_));
    }
    return std::move(open_.front().values.front());
  }

 private:
  struct Container {
    Json::array_t values;
    std::map<std::string, size_t> indices;  // In `values`, for an object.
    size_t next = 0;  // Where the next value goes: the end, unless its key came before.
  };

  bool Refuse(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  bool Open() {
    if (open_.size() > kMaxJsonDepth) {
      return Refuse(fmt::format("is nested deeper than the limit of {} levels", kMaxJsonDepth));
    }
    open_.emplace_back();
    return true;
  }

  Container Close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  bool Add(Json value) {
    if (++count_ > kMaxJsonValues) {
      return Refuse(fmt::format("is over the limit of {} JSON values", kMaxJsonValues));
    }
    Container& parent = open_.back();
    if (parent.next == parent.values.size()) parent.values.emplace_back();
    parent.values[parent.next++] = std::move(value);
    return true;
  }

  std::vector<Container> open_{1};  // The first holds the document.
  size_t count_ = 0;
  std::string problem_;
};

constexpr size_t kUnitEscapeBytes = 6;  // As in \u00e9.
constexpr uint32_t kHighSurrogates = 0xD800;
constexpr uint32_t kLowSurrogates = 0xDC00;

// Whether the text begins with the escape of one of the 1,024 surrogates from `first` on.
bool BeginsWithSurrogate(std::string_view text, uint32_t first) {
  if (!text.starts_with("\\u") || text.size() < kUnitEscapeBytes) return false;
  uint32_t unit = 0;
  std::from_chars(text.data() + 2, text.data() + kUnitEscapeBytes, unit, 16);
  return (unit & ~0x3FFU) == first;
}

// The text with U+FFFD for each half of a pair, at the same offsets. Nothing if it has none.
std::optional<std::string> WithoutLoneSurrogates(std::string_view text) {
  std::optional<std::string> mended;
  for (size_t at = 0; (at = text.find('\\', at)) != std::string_view::npos; at += 2) {
    const std::string_view rest = text.substr(at);
    const bool is_high = BeginsWithSurrogate(rest, kHighSurrogates);
    if (is_high && BeginsWithSurrogate(rest.substr(kUnitEscapeBytes), kLowSurrogates)) {
      at += kUnitEscapeBytes;
    } else if (is_high || BeginsWithSurrogate(rest, kLowSurrogates)) {
      if (!mended) mended.emplace(text);
      mended->replace(at, kUnitEscapeBytes, "\\ufffd");
    }
  }
  return mended;
}

}  // namespace

// JavaScript counts in UTF-16, so its programs cut characters in half when they shorten a text.
Result<Json> ParseJson(std::string_view text, std::string_view subject) {
  const std::optional<std::string> mended = WithoutLoneSurrogates(text);
  if (mended) text = *mended;
  Builder builder;
  Json::sax_parse(text, &builder);
  return builder.Finish(subject);
}

std::string ToText(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string ToIndentedText(const Json& value) {
  return value.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace kvkeep
