// Finds the constants with which a model's KV is best quantised, from what it computes on a few
// hundred tokens. They go in PagedCacheOptions::kv_constants. Move-only, and not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "kvkeep/layout.h"
#include "kvkeep/result.h"
#include "kvkeep/rope.h"
#include "kvkeep/tensor.h"

namespace kvkeep {

// What `kvkeep serve` calibrates on: a little each of prose, chat, code and other languages.
std::string_view CalibrationText();

class KvCalibration {
 public:
  // There is a Rope for each layer of `layout`.
  static Result<KvCalibration> Create(const Layout& layout, std::span<const Rope> ropes);

  KvCalibration(KvCalibration&& other) noexcept;
  KvCalibration& operator=(KvCalibration&& other) noexcept;
  ~KvCalibration();

  // Rows of one sequence from `first_position` on, on the CPU, as a PagedStep would take them.
  // Keys or values that it would not commit are an error.
  Status Add(int32_t layer, int32_t first_position, const InputTensor& queries,
             const InputTensor& keys, const InputTensor& values = {});

  // A stored format, which may be kept with the model.
  std::string Finish() const;

 private:
  struct Layers;

  explicit KvCalibration(std::unique_ptr<Layers> layers);

  std::unique_ptr<Layers> layers_;
};

}  // namespace kvkeep
