#include "server/llama/tensors.h"

#include <fmt/format.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memory>

namespace kvkeep {

Error NodeError(const ggml_tensor* node, std::string_view problem) {
  return {ErrorCode::kUnsupported,
          fmt::format("its node {} ({}) {}", node->name, ggml_op_desc(node), problem)};
}

void ReleasePages(const ggml_tensor* tensor) {
  const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  void* start = tensor->data;
  size_t size_bytes = ggml_nbytes(tensor);
  if (std::align(page_bytes, page_bytes, start, size_bytes) == nullptr) return;
  size_bytes -= size_bytes % page_bytes;
  // Or the system could make huge pages around the neighbours that stay, and so fill this in again.
  madvise(start, size_bytes, MADV_NOHUGEPAGE);
  madvise(start, size_bytes, MADV_DONTNEED);
}

}  // namespace kvkeep
