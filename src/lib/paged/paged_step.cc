#include "kvkeep/paged_step.h"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "lib/paged/shared_core.h"

namespace kvkeep {
namespace {

Status FirstUncommitted(std::span<const Status> statuses) {
  const auto failed = [](const Status& status) { return !status; };
  const auto first = std::ranges::find_if(statuses, failed);
  if (first == statuses.end()) return {};
  return Fail(first->error().code,
              fmt::format("{} of the step's {} sequences could not be committed. In part {}, {}",
                          std::ranges::count_if(statuses, failed), statuses.size(),
                          first - statuses.begin(), first->error().message));
}

}  // namespace

PagedStep::PagedStep(std::unique_ptr<State> state) : state_(std::move(state)) {}

PagedStep::PagedStep(PagedStep&& other) noexcept = default;

PagedStep& PagedStep::operator=(PagedStep&& other) noexcept {
  if (this != &other) {
    Abort();
    state_ = std::move(other.state_);
  }
  return *this;
}

PagedStep::~PagedStep() { Abort(); }

int32_t PagedStep::rows() const { return state_->rows; }

std::span<const StepSequence> PagedStep::sequences() const {
  std::span<const StepSequence> sequences;
  std::ignore = state_->With([&](PagedCore& /*core*/, const OpenStep& step) {
    sequences = step.sequences();
    return Status();
  });
  return sequences;
}

Status PagedStep::Append(int32_t layer, const InputTensor& keys, const InputTensor& values) {
  return state_->With(
      [&](PagedCore& /*core*/, OpenStep& step) { return step.Append(layer, keys, values); });
}

Status PagedStep::Attend(int32_t layer, const InputTensor& queries, const OutputTensor& outputs,
                         const AttendOptions& options) {
  return state_->With([&](PagedCore& /*core*/, OpenStep& step) {
    return step.Attend(layer, queries, outputs, options);
  });
}

Status PagedStep::Commit() {
  return state_->With([&](PagedCore& core, OpenStep& step) {
    return step.Finish().and_then([&](const std::vector<Status>& statuses) {
      core.EndStep(*std::exchange(state_->open, nullptr), statuses);
      return FirstUncommitted(statuses);
    });
  });
}

void PagedStep::Abort() {
  if (!state_) return;
  std::ignore = state_->With([&](PagedCore& core, OpenStep& /*step*/) {
    core.EndStep(*std::exchange(state_->open, nullptr));
    return Status();
  });
}

}  // namespace kvkeep
