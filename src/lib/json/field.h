// A typed reader of one value in a JSON request. A null counts as absent. A value of the wrong type
// or range reads as absent too, and leaves an error that names it, so a caller reads all that it
// needs and then checks `status` once. A field borrows the document; use it from one thread.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvkeep/result.h"
#include "lib/json/json.h"

namespace kvkeep {

class Field {
 public:
  // `name`, which must outlive the field, is what errors call the whole document.
  explicit Field(const Json& document, std::string_view name = "The body");

  Field operator[](std::string_view key) const;  // Rejects what is not an object.
  Field operator[](size_t index) const;          // Below `ArraySize`.

  bool present() const { return value_ != nullptr; }
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;
  bool Equals(std::string_view json_text) const;
  const Json* json() const { return value_; }  // Null if it is absent.
  const std::string& path() const { return path_; }

  // Rejects an absent field.
  const Field& Required() const;

  // For objects in which a misspelt key must not pass unnoticed.
  void RejectOtherKeys(std::initializer_list<std::string_view> known) const;

  std::optional<bool> Bool() const;
  std::optional<int64_t> Integer(int64_t min, int64_t max) const;
  std::optional<double> Number(double min, double max) const;
  std::optional<std::string> String(size_t max_bytes = SIZE_MAX) const;
  size_t ArraySize(size_t max_size = SIZE_MAX) const;
  std::vector<Field> Items(size_t max_size) const;  // Rejects a null among them.
  const Json* Object(size_t max_keys = SIZE_MAX) const;

  // The message is the field's name and then `problem`. Only a document's first error is kept.
  void Reject(std::string_view problem, ErrorCode code = ErrorCode::kInvalidArgument) const;
  Status status() const { return *status_; }

 private:
  Field(const Json* value, std::string path, std::shared_ptr<Status> status);

  const Json* value_;
  std::string path_;  // Such as `messages[2].content`.
  std::shared_ptr<Status> status_;
  std::string_view name_;  // Only where the path is empty.
};

}  // namespace kvkeep
