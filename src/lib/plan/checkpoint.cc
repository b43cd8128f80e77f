#include "lib/plan/checkpoint.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "lib/base/files.h"
#include "lib/json/field.h"

namespace kvkeep::plan {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxIndexBytes = 256 << 20;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kMaxCheckpointBytes = int64_t{1} << 50;

// What a server loads of one file. Absent if it is not a safetensors file, as a pointer of Git LFS
// is not. The file has a little-endian length of 8 bytes, that much JSON, and then the tensors.
std::optional<int64_t> LoadedBytes(const fs::path& path) {
  std::error_code error;
  const uintmax_t file_bytes = fs::file_size(path, error);
  if (error) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  uint64_t length = 0;
  for (int byte = 0; byte < 8; ++byte) length |= (file.get() & uint64_t{0xFF}) << (8 * byte);
  if (length > std::min<uint64_t>(file_bytes, kMaxHeaderBytes)) return std::nullopt;
  std::string text(length, '\0');
  file.read(text.data(), static_cast<std::streamsize>(length));
  const Result<Json> header = ParseJson(text);
  if (!header || !header->is_object()) return std::nullopt;

  int64_t bytes = 0;
  for (const auto& [name, entry] : header->items()) {
    if (name == "__metadata__") continue;
    const Field tensor(entry);
    const std::vector<Field> offsets = tensor["data_offsets"].Items(2);
    if (offsets.size() != 2) return std::nullopt;
    const int64_t start = offsets[0].Integer(0, kMaxCheckpointBytes).value_or(0);
    const int64_t size = offsets[1].Integer(start, kMaxCheckpointBytes).value_or(0) - start;
    // Servers load FP32 weights at 16 bits. Scales keep their 32 bits.
    bytes += tensor["dtype"].String() == "F32" && name.ends_with("weight") ? size / 2 : size;
    if (!tensor.status() || bytes > kMaxCheckpointBytes) return std::nullopt;
  }
  return bytes;
}

// Absent unless every shard is here.
std::optional<int64_t> BytesOfShards(const fs::path& folder, const Json* weight_map) {
  if (weight_map == nullptr) return std::nullopt;
  std::set<std::string> shards;
  for (const Json& shard : *weight_map) shards.insert(Field(shard).String().value_or(""));
  int64_t total = 0;
  for (const std::string& shard : shards) {
    const std::optional<int64_t> bytes = LoadedBytes(folder / shard);
    if (!bytes || total > kMaxCheckpointBytes) return std::nullopt;
    total += *bytes;
  }
  return total;
}

struct Weighed {
  int64_t bytes = 0;
  std::string_view source;
};

constexpr std::string_view kFromHeaders = "safetensors headers";

// By the shards' own headers if they are all here. Otherwise by the index's total, which has no
// types, so the parameters that were `counted` from the config tell whether it is of FP32.
Result<Weighed> WeighIndex(const fs::path& folder, bool is_fp32, const Weights& counted) {
  const Result<Json> document =
      ReadSmallFile(folder / kCheckpointIndex, kMaxIndexBytes).and_then([](const auto& text) {
        return ParseJson(text, "It");
      });
  if (!document) return Fail(document.error());
  const Field index(*document, "It");
  if (const auto bytes = BytesOfShards(folder, index["weight_map"].Object()); bytes > 0) {
    return Weighed{*bytes, kFromHeaders};
  }
  const auto total = index["metadata"]["total_size"].Required().Integer(1, kMaxCheckpointBytes);
  if (!total) return Fail(index.status().error());
  if (counted.parameters == 0) return Weighed{is_fp32 ? *total / 2 : *total, kCheckpointIndex};

  // Encoders and draft layers add a little to what was counted.
  const auto is_about = [&](double bytes_each) {
    const double ratio = static_cast<double>(*total) / (bytes_each * counted.parameters);
    return ratio > 0.98 && ratio < 1.1;
  };
  // A quantised checkpoint may come with the index of the one that it was made from.
  if (counted.bytes > 0 && counted.bytes < 1.5 * counted.parameters && is_about(2)) {
    return Fail(ErrorCode::kInvalidArgument,
                "Its total_size is that of the model at 16 bits, and not as it is quantised.");
  }
  const bool is_halved = is_about(4) || (is_fp32 && *total > 3 * counted.parameters);
  return Weighed{is_halved ? *total / 2 : *total, kCheckpointIndex};
}

}  // namespace

void WeighCheckpoint(const fs::path& folder, bool is_fp32, ModelSpec& model) {
  const Weights counted = model.weights.value_or(Weights());
  std::error_code ignored;
  Result<Weighed> weighed = Weighed();
  // As in transformers, a single file wins over an index.
  if (const auto bytes = LoadedBytes(folder / "model.safetensors"); bytes > 0) {
    weighed = Weighed{*bytes, kFromHeaders};
  } else if (fs::is_regular_file(folder / kCheckpointIndex, ignored)) {
    weighed = WeighIndex(folder, is_fp32, counted);
  } else {
    return;
  }
  if (!weighed) {
    model.weight_notes.push_back(
        fmt::format("{} is not used. {}", kCheckpointIndex, weighed.error().message));
    return;
  }
  model.checkpoint_bytes = weighed->bytes;
  model.weight_notes = {fmt::format(
      "The weights are the checkpoint's, by its {}, with any encoder or layer for speculative "
      "decoding that it has.",
      weighed->source)};
  if (counted.bytes > 0 && std::abs(weighed->bytes - counted.bytes) > counted.bytes / 100) {
    model.weight_notes.back() += fmt::format(" By its config, the language model has {} bytes.",
                                             fmt::group_digits(counted.bytes));
  }
}

}  // namespace kvkeep::plan
