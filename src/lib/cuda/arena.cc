#include "lib/cuda/arena.h"

#include <algorithm>
#include <deque>
#include <utility>

namespace kvkeep::cuda {

Arena::Loan::Loan(Arena& arena, cudaStream_t stream, std::vector<std::byte*> pages)
    : arena_(arena), stream_(stream), pages_(std::move(pages)) {
  const std::scoped_lock lock(arena_.mutex_);
  arena_.loans_.push_back(this);
}

Arena::Loan::~Loan() {
  const std::scoped_lock lock(arena_.mutex_);
  SettleLocked();
  std::erase(arena_.loans_, this);
}

cudaError_t Arena::Loan::Use(
    const std::function<cudaError_t(std::span<std::byte* const>)>& launch) {
  const Gpu::Scope scope(arena_.gpu_);
  const std::scoped_lock lock(arena_.mutex_);
  if (changed_) {
    arena_.AwaitSwapsIn();
    arena_.LaunchGathered();
    // A stream of another GPU fails here, before it has been given anything to wait for or do.
    cudaError_t result = Handled(cudaEventRecord(arena_.order_.get(), stream_));
    if (result == cudaSuccess) result = Handled(arena_.Order(arena_.stream_.get(), stream_));
    if (result != cudaSuccess) return result;
  }
  if (arena_.gpu_.fault() != cudaSuccess) return arena_.gpu_.fault();
  used_ = true;
  const cudaError_t result = Handled(launch(std::span(pages_).first(changed_ ? pages_.size() : 0)));
  if (result == cudaSuccess) changed_ = false;
  return result;
}

cudaError_t Arena::Loan::Settle() {
  const std::scoped_lock lock(arena_.mutex_);
  SettleLocked();
  return arena_.gpu_.fault();
}

void Arena::Loan::SettleLocked() {
  if (!std::exchange(used_, false)) return;
  const Gpu::Scope scope(arena_.gpu_);
  arena_.gpu_.Check(arena_.Order(stream_, arena_.stream_.get()));
}

std::unique_ptr<Arena> Arena::Create(Gpu& gpu, const std::vector<int64_t>& slot_bytes,
                                     int64_t budget_bytes) {
  const Gpu::Scope scope(gpu);
  std::unique_ptr<Arena> arena(new Arena(gpu, slot_bytes, budget_bytes));
  if (!arena->memory_ || !arena->in_buffers_.allocated() || !arena->out_buffers_.allocated()) {
    return nullptr;
  }
  cudaStream_t stream = arena->stream_.get();
  gpu.Check(cudaMemsetAsync(arena->memory_.get(), 0, arena->map_.buffer_bytes(), stream));
  if (!gpu.Check(cudaEventRecord(arena->launched_.get(), stream))) return nullptr;
  return arena;
}

Arena::Arena(Gpu& gpu, const std::vector<int64_t>& slot_bytes, int64_t budget_bytes)
    : gpu_(gpu),
      map_(slot_bytes, budget_bytes),
      memory_(Gpu::Allocate(map_.buffer_bytes())),
      in_buffers_(gpu, std::ranges::max(slot_bytes)),
      out_buffers_(gpu, std::ranges::max(slot_bytes)),
      stream_(gpu.MakeStream()),
      in_stream_(gpu.MakeStream()),
      out_stream_(gpu.MakeStream()),
      order_(gpu.MakeEvent()),
      launched_(gpu.MakeEvent()) {}

// Nothing may be freed while a stream still uses it.
Arena::~Arena() {
  for (cudaStream_t stream : {stream_.get(), in_stream_.get(), out_stream_.get()}) {
    Handled(cudaStreamSynchronize(stream));
  }
}

void Arena::Commit(Slot slot) {
  const std::scoped_lock lock(mutex_);
  Relocate(map_.Add(slot));
}

void Arena::Discard(Slot slot) {
  const std::scoped_lock lock(mutex_);
  LaunchGathered();  // Its clear, since its addresses may next be part of a block of another size.
  Relocate(map_.Remove(slot));
}

// Only calls that come one at a time change the map, so those read it without the mutex.
std::span<std::byte> Arena::At(Slot slot) {
  return {Address(slot), static_cast<size_t>(map_.bytes(slot))};
}

void Arena::Copy(Slot from, Slot to) {
  const std::scoped_lock lock(mutex_);
  Gather({Address(from), Address(to), map_.bytes(to)});
}

void Arena::Clear(Slot slot) {
  const std::scoped_lock lock(mutex_);
  Gather({nullptr, Address(slot), map_.bytes(slot)});
}

bool Arena::Read(std::span<const Slot> slots, const Reader& reader) {
  const Gpu::Scope scope(gpu_);
  {
    const std::scoped_lock lock(mutex_);
    AwaitSwapsIn();
    LaunchGathered();
    gpu_.Check(Order(stream_.get(), out_stream_.get()));
  }
  // The GPU copies the next few slots while the reader has one.
  std::deque<PinnedBuffers::Buffer> ahead;
  bool wanted = true;
  for (size_t next = 0; wanted && next < slots.size(); ++next) {
    while (ahead.size() < std::min(PinnedBuffers::kCount, slots.size() - next)) {
      const std::span<const std::byte> page = At(slots[next + ahead.size()]);
      const PinnedBuffers::Buffer& buffer = ahead.emplace_back(out_buffers_.Take());
      gpu_.Check(cudaMemcpyAsync(buffer.bytes.get(), page.data(), page.size(),
                                 cudaMemcpyDeviceToHost, out_stream_.get()));
      gpu_.Check(cudaEventRecord(buffer.copied.get(), out_stream_.get()));
    }
    wanted = gpu_.Check(cudaEventSynchronize(ahead.front().copied.get())) &&
             reader(std::span(ahead.front().bytes.get(), map_.bytes(slots[next])));
    out_buffers_.Return(std::move(ahead.front()));
    ahead.pop_front();
  }
  // A copy that is no longer wanted must not run on into the time when its block is another's.
  for (PinnedBuffers::Buffer& unread : ahead) {
    gpu_.Check(cudaEventSynchronize(unread.copied.get()));
    out_buffers_.Return(std::move(unread));
  }
  return gpu_.fault() == cudaSuccess;
}

bool Arena::Write(Slot slot, const Writer& writer) {
  const Gpu::Scope scope(gpu_);
  PinnedBuffers::Buffer buffer = in_buffers_.Take();
  const bool filled = writer(std::span(buffer.bytes.get(), map_.bytes(slot)));
  if (filled) {
    // The slot may have moved while it was being filled, so its address is found only now.
    const std::scoped_lock lock(mutex_);
    LaunchGathered();
    gpu_.Check(cudaStreamWaitEvent(in_stream_.get(), launched_.get(), 0));
    gpu_.Check(cudaMemcpyAsync(Address(slot), buffer.bytes.get(), map_.bytes(slot),
                               cudaMemcpyHostToDevice, in_stream_.get()));
    gpu_.Check(cudaEventRecord(buffer.copied.get(), in_stream_.get()));
    swapping_in_ = true;
  }
  in_buffers_.Return(std::move(buffer));
  return filled && gpu_.fault() == cudaSuccess;
}

void Arena::Flush() {
  const std::scoped_lock lock(mutex_);
  LaunchGathered();
}

void Arena::Wipe() {
  const Gpu::Scope scope(gpu_);
  Flush();
  gpu_.Check(cudaEventSynchronize(launched_.get()));
  in_buffers_.Wipe();
  out_buffers_.Wipe();
}

// Between moves, two blocks overlap only if they have one address.
void Arena::Gather(const BlockCopy& copy) {
  if (gathered_targets_.contains(copy.from) || gathered_targets_.contains(copy.to) ||
      gathered_sources_.contains(copy.to)) {
    LaunchGathered();
  }
  gathered_.push_back(copy);
  gathered_sources_.insert(copy.from);
  gathered_targets_.insert(copy.to);
}

void Arena::Relocate(const std::vector<SlotMap::Move>& moves) {
  for (const SlotMap::Move& move : moves) {
    std::byte* from = memory_.get() + move.from;
    std::byte* to = memory_.get() + move.to;
    for (Loan* loan : loans_) {
      if (std::ranges::find(loan->pages_, from) == loan->pages_.end()) continue;
      loan->SettleLocked();
      std::ranges::replace(loan->pages_, from, to);
      loan->changed_ = true;
    }
    LaunchGathered();
    Gather({from, to, move.bytes});
    Gather({nullptr, from, move.bytes});
    LaunchGathered();
  }
}

void Arena::LaunchGathered() {
  if (gathered_.empty()) return;
  const Gpu::Scope scope(gpu_);
  AwaitSwapsIn();
  gpu_.Check(CopyBlocks(gathered_, stream_.get()));
  gpu_.Check(cudaEventRecord(launched_.get(), stream_.get()));
  gathered_.clear();
  gathered_sources_.clear();
  gathered_targets_.clear();
}

void Arena::AwaitSwapsIn() {
  if (std::exchange(swapping_in_, false)) gpu_.Check(Order(in_stream_.get(), stream_.get()));
}

// A wait is for the event as last recorded, so one event serves every pair.
cudaError_t Arena::Order(cudaStream_t first, cudaStream_t then) {
  const cudaError_t result = cudaEventRecord(order_.get(), first);
  return result == cudaSuccess ? cudaStreamWaitEvent(then, order_.get(), 0) : result;
}

}  // namespace kvkeep::cuda
