#include "server/llama/gguf_file.h"

#include <fmt/format.h>
#include <ggml-cpp.h>
#include <llama.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

#include "server/llama/model_file.h"
#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

using Metadata = nlohmann::ordered_json;

// Lists that matter have a value for each layer.
constexpr size_t kMaxListedValues = 4096;
constexpr int64_t kMaxHeaderKeys = 10'000;
constexpr int64_t kMaxTotal = int64_t{1} << 53;

template <typename T>
Metadata Element(const void* data, size_t index) {
  T value;
  std::memcpy(&value, static_cast<const char*>(data) + index * sizeof(T), sizeof(T));
  return value;
}

// Null for what is not an integer.
Metadata IntegerAt(gguf_type type, const void* data, size_t index) {
  switch (type) {
    case GGUF_TYPE_BOOL:
    case GGUF_TYPE_UINT8:
      return Element<uint8_t>(data, index);
    case GGUF_TYPE_UINT16:
      return Element<uint16_t>(data, index);
    case GGUF_TYPE_INT32:
      return Element<int32_t>(data, index);
    case GGUF_TYPE_UINT32:
      return Element<uint32_t>(data, index);
    case GGUF_TYPE_INT64:
    case GGUF_TYPE_UINT64:
      return Element<int64_t>(data, index);
    default:
      return nullptr;
  }
}

Metadata ValueOf(const gguf_context* file, int64_t key) {
  const gguf_type type = gguf_get_kv_type(file, key);
  if (type == GGUF_TYPE_STRING) return gguf_get_val_str(file, key);
  if (type != GGUF_TYPE_ARRAY) return IntegerAt(type, gguf_get_val_data(file, key), 0);
  const gguf_type element = gguf_get_arr_type(file, key);
  const size_t count = gguf_get_arr_n(file, key);
  if (element == GGUF_TYPE_STRING || count > kMaxListedValues) return nullptr;
  Metadata list = Metadata::array();
  for (size_t i = 0; i < count; ++i) {
    list.push_back(IntegerAt(element, gguf_get_arr_data(file, key), i));
  }
  return list;
}

// Saturates, since the sizes are whatever a file says.
void AddUp(int64_t& total, uint64_t more) {
  total = std::min<int64_t>(total + std::min<uint64_t>(more, kMaxTotal), kMaxTotal);
}

Status AddPart(const std::filesystem::path& path, bool is_first, GgufHeader& header) {
  const Status read = CallLlama(ErrorCode::kInvalidArgument, [&] {
    ggml_context* described = nullptr;
    const gguf_context_ptr file(
        gguf_init_from_file(path.c_str(), {.no_alloc = true, .ctx = &described}));
    if (!file) return false;
    const ggml_context_ptr tensors(described);
    for (ggml_tensor* tensor = ggml_get_first_tensor(described); tensor != nullptr;
         tensor = ggml_get_next_tensor(described, tensor)) {
      AddUp(header.weight_bytes, ggml_nbytes(tensor));
      AddUp(header.parameters, ggml_nelements(tensor));
      if (std::string_view(tensor->name).find("_exps.") != std::string_view::npos) {
        AddUp(header.expert_parameters, ggml_nelements(tensor));
      }
    }
    // Every part has tensors, but only the first has the model's settings.
    const int64_t keys = is_first ? gguf_get_n_kv(file.get()) : 0;
    if (keys > kMaxHeaderKeys) {
      throw std::length_error(fmt::format("it is over the limit of {} keys", kMaxHeaderKeys));
    }
    for (int64_t key = 0; key < keys; ++key) {
      const std::string name = gguf_get_key(file.get(), key);
      if (!name.starts_with("tokenizer.")) header.metadata[name] = ValueOf(file.get(), key);
    }
    return true;
  });
  return read.map_error([&](Error error) {
    error.message = fmt::format("cannot read the header of {}: {}", path.string(), error.message);
    return error;
  });
}

}  // namespace

Result<GgufHeader> ReadGgufHeader(const std::filesystem::path& gguf) {
  GgufHeader header;
  Status status = InitializeLlama().and_then([&] { return AddPart(gguf, true, header); });
  const Metadata parts = header.metadata.value("split.count", Metadata());
  const int count = parts.is_number_integer() ? parts.get<uint16_t>() : 1;
  const std::vector<std::filesystem::path> paths = SplitPaths(gguf, count);
  if (status && count > 1 && paths.empty()) {
    return Fail(
        ErrorCode::kInvalidArgument,
        fmt::format("{} is one of {} parts, and is not named as the first", gguf.string(), count));
  }
  for (int part = 1; status && part < count; ++part) status = AddPart(paths[part], false, header);
  return status.map([&] { return std::move(header); });
}

Status Quantize(const std::filesystem::path& source, const std::filesystem::path& destination,
                int file_type) {
  llama_model_quantize_params params = llama_model_quantize_default_params();
  params.ftype = static_cast<llama_ftype>(file_type);
  return InitializeLlama().and_then([&] {
    return CallLlama(ErrorCode::kIo, [&] {
      return llama_model_quantize(source.c_str(), destination.c_str(), &params) == 0;
    });
  });
}

}  // namespace kvkeep
