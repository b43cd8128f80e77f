// The core as a cache and its steps share it: any of them may be in use, on any thread, when it
// closes.
#pragma once

#include <unistd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <type_traits>
#include <utility>

#include "lib/paged/core.h"

namespace kvkeep {

class SharedCore {
 public:
  explicit SharedCore(Layout layout) : layout_(std::move(layout)) {}

  const Layout& layout() const { return layout_; }

  // To be changed only while no device refers to them.
  kernels::KvTransforms& transforms() { return transforms_; }

  // Once, before it is shared. The core may refer to layout() and transforms().
  void Open(std::unique_ptr<PagedCore> core) { core_ = std::move(core); }

  // Calls `use`, which returns a Result, with the core kept open meanwhile.
  template <typename Use>
  std::invoke_result_t<Use, PagedCore&> With(const Use& use) {
    if (forked()) {
      return Fail(ErrorCode::kUnavailable,
                  "the cache belongs to the parent of this process: make a new one after a fork");
    }
    if (!closing_) {
      const std::shared_lock lock(mutex_);
      if (core_) return use(*core_);
    }
    return Fail(ErrorCode::kUnavailable, "the cache is closed");
  }

  void Close() {
    if (forked()) {
      // Its threads are not in this process, and its files are the parent's to write.
      [[maybe_unused]] const PagedCore* abandoned = core_.release();
      return;
    }
    closing_ = true;  // Or a stream of calls could keep the mutex shared for ever.
    const std::scoped_lock lock(mutex_);
    core_.reset();
  }

 private:
  bool forked() const { return getpid() != process_; }

  const Layout layout_;
  kernels::KvTransforms transforms_;
  const pid_t process_ = getpid();
  std::atomic<bool> closing_ = false;
  std::shared_mutex mutex_;
  std::unique_ptr<PagedCore> core_;
};

struct PagedStep::State {
  State(std::shared_ptr<SharedCore> core, OpenStep* step)
      : shared(std::move(core)), open(step), rows(step->rows()) {}

  // Calls `use` with the core and the step, unless either has ended. One thread does at a time.
  template <typename Use>
  Status With(const Use& use) {
    return shared->With([&](PagedCore& core) -> Status {
      const std::scoped_lock lock(mutex);
      if (open == nullptr) return Fail(ErrorCode::kInvalidArgument, "the step has ended", "step");
      return use(core, *open);
    });
  }

  const std::shared_ptr<SharedCore> shared;
  OpenStep* open;  // The core's. Null once the step has ended.
  const int32_t rows;
  std::mutex mutex;
};

}  // namespace kvkeep
