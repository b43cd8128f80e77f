#include "thread_block.h"

#include <algorithm>
#include <array>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <memory>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep::cuda::emulator {
namespace {

using boost::context::fiber;

constexpr size_t kWarpLanes = 32;

struct Thread {
  fiber body;  // Empty once it has returned.
  fiber scheduler;
  WarpInstruction instruction = nullptr;  // What it waits at. Null is __syncthreads.
  void* operands = nullptr;
  std::deque<std::vector<AsyncCopy>> copy_groups;
};

Thread* running = nullptr;
std::span<uint4> shared_chunks;

void Suspend(WarpInstruction instruction, void* operands) {
  Thread& thread = *running;
  thread.instruction = instruction;
  thread.operands = operands;
  thread.scheduler = std::move(thread.scheduler).resume();
}

// Returns whether the warp waits at __syncthreads, and so has not ended.
bool RunWarp(std::span<Thread> lanes, size_t first_thread, bool reversed) {
  while (true) {
    std::array<void*, kWarpLanes> operands{};
    for (size_t i = 0; i < kWarpLanes; ++i) {
      const size_t lane = reversed ? kWarpLanes - 1 - i : i;
      running = &lanes[lane];
      threadIdx.x = first_thread + lane;
      running->instruction = nullptr;
      running->body = std::move(running->body).resume();
      operands[lane] = running->operands;
    }
    for (const Thread& lane : lanes) {
      KVKEEP_CHECK(lane.instruction == lanes[0].instruction && !lane.body == !lanes[0].body);
    }
    if (lanes[0].instruction == nullptr) return static_cast<bool>(lanes[0].body);
    lanes[0].instruction(operands);
  }
}

void RunBlock(std::span<Thread> threads, bool reversed) {
  const size_t warps = threads.size() / kWarpLanes;
  for (size_t waiting = warps; waiting > 0;) {
    KVKEEP_CHECK(waiting == warps);
    waiting = 0;
    for (size_t i = 0; i < warps; ++i) {
      const size_t first = (reversed ? warps - 1 - i : i) * kWarpLanes;
      waiting += RunWarp(threads.subspan(first, kWarpLanes), first, reversed) ? 1 : 0;
    }
  }
}

}  // namespace

void RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static boost::context::pooled_fixedsize_stack stacks(size_t{64} << 10);
  KVKEEP_CHECK(config.blockDim.x % kWarpLanes == 0);
  // As much again lies after it, to catch a plain store that goes past its end.
  std::vector<uint4> memory(config.dynamicSmemBytes / sizeof(uint4) * 2 + 2);
  const std::span<std::byte> all = std::as_writable_bytes(std::span(memory));
  shared_chunks = std::span(memory).first(config.dynamicSmemBytes / sizeof(uint4));
  const auto is_nan = [](std::byte byte) { return byte == std::byte{0xff}; };
  std::vector<Thread> threads(config.blockDim.x);
  for (uint32_t block = 0; block < config.gridDim.x * config.gridDim.y; ++block) {
    blockIdx = dim3(block % config.gridDim.x, block / config.gridDim.x);
    std::ranges::fill(all, std::byte{0xff});
    for (Thread& state : threads) {
      state.copy_groups.assign(1, {});
      state.body = fiber(std::allocator_arg, stacks, [&](fiber&& scheduler) {
        state.scheduler = std::move(scheduler);
        thread();
        for (const auto& group : state.copy_groups) KVKEEP_CHECK(group.empty());
        return std::move(state.scheduler);
      });
    }
    RunBlock(threads, block % 2 == 1);
    KVKEEP_CHECK(std::ranges::all_of(all.subspan(config.dynamicSmemBytes), is_nan));
  }
}

void RunInWarp(WarpInstruction instruction, void* operands) { Suspend(instruction, operands); }

std::span<uint4> SharedChunks() { return shared_chunks; }

std::deque<std::vector<AsyncCopy>>& CopyGroups() { return running->copy_groups; }

}  // namespace kvkeep::cuda::emulator

void __syncthreads() { kvkeep::cuda::emulator::Suspend(nullptr, nullptr); }
