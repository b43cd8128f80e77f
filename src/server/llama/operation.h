// What kvkeep runs for one node of a graph.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "lib/team/team.h"

namespace kvkeep {

// Less than this of a node that passes once over its floats is not worth a task of its own.
inline constexpr int64_t kTaskFloats = 4096;

// A function that reads a node's inputs, and writes what the node would to `output`, which has the
// node's strides. It does not throw. It outlives the graph, so it holds TensorViews and no node.
//
// Between two uses a whole model passes through the caches, and most operations of a decoding step
// are shorter than a few reads from memory. So, unlike std::function, it can prefetch its closure.
class Operation {
 public:
  Operation() = default;

  template <std::invocable<float*, kernels::Team&> Closure>
    requires(!std::same_as<Closure, Operation>)
  Operation(Closure closure)  // NOLINT(google-explicit-constructor): as std::function's.
      : closure_(std::make_shared<const Closure>(std::move(closure))),
        closure_bytes_(sizeof(Closure)),
        call_([](const void* erased, float* output, kernels::Team& team) {
          (*static_cast<const Closure*>(erased))(output, team);
        }) {}

  explicit operator bool() const { return call_ != nullptr; }
  void operator()(float* output, kernels::Team& team) const { call_(closure_.get(), output, team); }

  void Prefetch() const {
    constexpr size_t kLineBytes = 64;
    const auto* bytes = static_cast<const std::byte*>(closure_.get());
    for (size_t at = 0; at < closure_bytes_; at += kLineBytes) __builtin_prefetch(bytes + at);
    __builtin_prefetch(bytes + closure_bytes_ - 1);
  }

 private:
  std::shared_ptr<const void> closure_;
  size_t closure_bytes_ = 0;
  void (*call_)(const void*, float*, kernels::Team&) = nullptr;
};

}  // namespace kvkeep
