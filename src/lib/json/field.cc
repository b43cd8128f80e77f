#include "lib/json/field.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

namespace kvkeep {
namespace {

// Clients in languages with one number type may write 16 as 16.0.
std::optional<int64_t> AsInteger(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > INT64_MAX) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::trunc(number) || std::abs(number) >= 0x1p63) return std::nullopt;
  return static_cast<int64_t>(number);
}

}  // namespace

Field::Field(const Json& document, std::string_view name)
    : value_(&document), status_(std::make_shared<Status>()), name_(name) {}

Field::Field(const Json* value, std::string path, std::shared_ptr<Status> status)
    : value_(value != nullptr && !value->is_null() ? value : nullptr),
      path_(std::move(path)),
      status_(std::move(status)) {}

Field Field::operator[](std::string_view key) const {
  const Json* member = nullptr;
  if (present()) {
    if (!value_->is_object()) Reject("must be a JSON object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {member, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", key), status_};
}

Field Field::operator[](size_t index) const {
  return {&value_->at(index), fmt::format("{}[{}]", path_, index), status_};
}

bool Field::is_string() const { return present() && value_->is_string(); }

bool Field::is_array() const { return present() && value_->is_array(); }

bool Field::is_object() const { return present() && value_->is_object(); }

bool Field::Equals(std::string_view json_text) const {
  return present() && *value_ == ParseJson(json_text).value();
}

const Field& Field::Required() const {
  if (!present()) Reject("is required");
  return *this;
}

void Field::RejectOtherKeys(std::initializer_list<std::string_view> known) const {
  if (!present() || !value_->is_object()) return;
  for (const auto& [key, value] : value_->items()) {
    if (std::ranges::count(known, key) > 0) continue;
    Reject(fmt::format("has the unknown field {:?}; it takes {}", key.substr(0, 64),
                       fmt::join(known, ", ")));
  }
}

std::optional<bool> Field::Bool() const {
  if (!present()) return std::nullopt;
  if (value_->is_boolean()) return value_->get<bool>();
  Reject("must be true or false");
  return std::nullopt;
}

std::optional<int64_t> Field::Integer(int64_t min, int64_t max) const {
  if (!present()) return std::nullopt;
  const std::optional<int64_t> value = AsInteger(*value_);
  if (value && *value >= min && *value <= max) return value;
  Reject(fmt::format("must be an integer from {} to {}", min, max));
  return std::nullopt;
}

std::optional<double> Field::Number(double min, double max) const {
  if (!present()) return std::nullopt;
  if (value_->is_number()) {
    if (const auto value = value_->get<double>(); value >= min && value <= max) return value;
  }
  Reject(fmt::format("must be a number from {} to {}", min, max));
  return std::nullopt;
}

std::optional<std::string> Field::String(size_t max_bytes) const {
  if (!present()) return std::nullopt;
  if (!is_string()) {
    Reject("must be a string");
    return std::nullopt;
  }
  const auto& text = value_->get_ref<const std::string&>();
  if (text.size() <= max_bytes) return text;
  Reject(fmt::format("is over the limit of {} bytes", max_bytes));
  return std::nullopt;
}

size_t Field::ArraySize(size_t max_size) const {
  if (!present()) return 0;
  if (is_array() && value_->size() <= max_size) return value_->size();
  Reject(is_array() ? fmt::format("is over the limit of {} items", max_size) : "must be an array");
  return 0;
}

std::vector<Field> Field::Items(size_t max_size) const {
  std::vector<Field> items;
  const size_t size = ArraySize(max_size);
  items.reserve(size);
  for (size_t i = 0; i < size; ++i) items.push_back((*this)[i].Required());
  return items;
}

const Json* Field::Object(size_t max_keys) const {
  if (!present() || (is_object() && value_->size() <= max_keys)) return value_;
  Reject(is_object() ? fmt::format("is over the limit of {} keys", max_keys)
                     : "must be a JSON object");
  return nullptr;
}

void Field::Reject(std::string_view problem, ErrorCode code) const {
  if (!*status_) return;
  const std::string subject = path_.empty() ? std::string(name_) : "'" + path_ + "'";
  *status_ = Fail(code, fmt::format("{} {}.", subject, problem), path_);
}

}  // namespace kvkeep
