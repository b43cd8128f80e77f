#include "lib/store/learned_state.h"

#include <chrono>
#include <tuple>
#include <utility>

#include "lib/base/digest.h"
#include "lib/base/files.h"

namespace kvkeep {
namespace {

constexpr std::chrono::minutes kLearnedSaveInterval{10};
constexpr size_t kMaxLearnedBytes = size_t{1} << 20;

}  // namespace

LearnedState::~LearnedState() {
  if (queue_) queue_->Drain();
  if (const std::function<void()> write = TakeWrite()) write();
}

void LearnedState::Poll(Instant now) {
  if (due_at_ == Instant::max()) due_at_ = now + kLearnedSaveInterval;
  if (now < due_at_) return;
  due_at_ = now + kLearnedSaveInterval;
  std::function<void()> write = TakeWrite();
  if (!write) return;
  if (!queue_) queue_ = MakeThreadQueue(Lane::kWrites);
  queue_->Post(std::move(write));
}

std::filesystem::path LearnedState::FileOf(const std::filesystem::path& state_directory,
                                           std::string_view name) {
  if (state_directory.empty()) return {};
  const Digest digest = Hasher().Add("traffic", name).Finish();
  return state_directory / "eviction-v1" / ToHex(std::span(digest).first(8));
}

std::string LearnedState::Read() const {
  return file_.empty() ? std::string() : ReadSmallFile(file_, kMaxLearnedBytes).value_or("");
}

// Null if there is nothing new.
std::function<void()> LearnedState::TakeWrite() {
  std::string bytes = file_.empty() ? std::string() : save_();
  if (bytes.empty() || bytes == saved_) return nullptr;
  saved_ = bytes;
  return [file = file_, bytes = std::move(bytes)] {
    std::ignore = WritePrivateFile(file, bytes, IfPresent::kReplace);
  };
}

}  // namespace kvkeep
