#include "server/llama/added_keys.h"

#include <fmt/format.h>
#include <ggml-cpp.h>

#include <string_view>
#include <vector>

#include "server/llama/runtime.h"

namespace kvkeep {
namespace {

constexpr const char* kAddedKeys = "kvkeep.added_keys";

bool HasNoBearingOnKv(std::string_view key) {
  return key.starts_with("general.sampling.") || key.starts_with("tokenizer.") ||
         key.starts_with("kvkeep.");
}

FileHead RemoveAddedKeys(gguf_context* file) {
  const int64_t list = gguf_find_key(file, kAddedKeys);
  if (list < 0 || gguf_get_kv_type(file, list) != GGUF_TYPE_ARRAY ||
      gguf_get_arr_type(file, list) != GGUF_TYPE_STRING ||
      gguf_get_arr_n(file, list) > static_cast<size_t>(gguf_get_n_kv(file))) {
    return {};
  }
  std::vector<std::string> keys = {kAddedKeys};
  for (size_t i = 0; i < gguf_get_arr_n(file, list); ++i) {
    keys.emplace_back(gguf_get_arr_str(file, list, i));
  }
  for (const std::string& key : keys) {
    if (HasNoBearingOnKv(key)) gguf_remove_key(file, key.c_str());
  }
  // Tensors' offsets count from the end of the head's padding, so they stay as they are.
  FileHead head{.content = std::string(gguf_get_meta_size(file), '\0'),
                .replaced_bytes = static_cast<int64_t>(gguf_get_data_offset(file))};
  gguf_get_meta_data(file, head.content.data());
  return head;
}

}  // namespace

Result<FileHead> HeadWithoutAddedKeys(const std::filesystem::path& gguf) {
  FileHead head;
  const Status read = InitializeLlama().and_then([&] {
    return CallLlama(ErrorCode::kIo, [&] {
      const gguf_context_ptr file(
          gguf_init_from_file(gguf.c_str(), {.no_alloc = true, .ctx = nullptr}));
      if (file) head = RemoveAddedKeys(file.get());
      return file != nullptr;
    });
  });
  if (read) return head;
  return Fail(read.error().code,
              fmt::format("cannot read {}: {}", gguf.string(), read.error().message));
}

}  // namespace kvkeep
