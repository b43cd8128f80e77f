#include "tools/replay/simulation/replica.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>
#include <vector>

#include "lib/cache/kv_cache.h"
#include "lib/engine/factory.h"

namespace kvkeep::sim {
namespace {

constexpr double kMaxRatioError = 0.05;

// The fewest pages for each of these sizes that keep their ratios.
std::vector<int32_t> PagesOfSizes(const std::vector<int64_t>& sizes) {
  const auto smallest_bytes = static_cast<double>(std::ranges::min(sizes));
  for (int32_t fewest = 1;; ++fewest) {
    std::vector<int32_t> pages;
    for (const int64_t bytes : sizes) {
      const double exact = fewest * static_cast<double>(bytes) / smallest_bytes;
      if (std::abs(std::round(exact) / exact - 1) > kMaxRatioError) break;
      pages.push_back(static_cast<int32_t>(std::lround(exact)));
    }
    if (pages.size() == sizes.size()) return pages;
  }
}

Layout StandInFor(const Layout& real) {
  std::vector<int64_t> sizes;
  for (const LayerGroup& group : real.groups()) sizes.push_back(group.block_bytes);
  if (real.has_state()) sizes.push_back(real.StateBytes());
  const std::vector<int32_t> pages = PagesOfSizes(sizes);
  // A head's keys and values, at two bytes each, then fill a page.
  const auto dim = static_cast<int32_t>(kBlockAlignmentBytes / real.block_tokens() / 4);
  std::vector<LayerShape> layers;
  for (const LayerGroup& group : real.groups()) {
    layers.push_back(
        {.kv_heads = pages[layers.size()], .key_dim = dim, .value_dim = dim, .span = group.span});
  }
  std::vector<int64_t> state_bytes;
  for (int64_t rest = real.has_state() ? pages.back() * kBlockAlignmentBytes : 0; rest > 0;) {
    rest -= state_bytes.emplace_back(std::min(rest, kMaxStateBlockBytes));
  }
  return Layout::Create(layers, real.block_tokens(), state_bytes).value();
}

// How often an engine that is waiting looks at its deadlines and its backlog of writes.
constexpr std::chrono::milliseconds kIdleTick{10};

}  // namespace

ScaledModel::ScaledModel(const Deployment& deployment)
    : layout_(StandInFor(deployment.layout)),
      pool_row_bytes_(deployment.pool_row_bytes),
      tier_row_bytes_(RowAndStateBytes(deployment.layout)) {}

int64_t ScaledModel::Scale(int64_t bytes, int64_t row_bytes) const {
  const double rows = static_cast<double>(bytes) / static_cast<double>(row_bytes);
  return std::llround(std::min(rows * static_cast<double>(RowAndStateBytes(layout_)), 0x1p56));
}

Replica::Replica(const Deployment& deployment, const ScaledModel& scaled)
    : deployment_(deployment),
      scaled_(scaled),
      info_{.layout = scaled.layout(),
            .vocab_size = INT32_MAX,
            .max_model_len = deployment.max_context,
            .max_step_tokens = deployment.step_tokens,
            .max_step_sequences = deployment.max_num_seqs,
            .identity = "simulated",
            .numerics_id = "simulated"} {}

Status Replica::Start(const std::shared_ptr<StoreContents>& shared) {
  TierBackends backends;
  backends.make_queue = [this](Lane) { return io_.MakeQueue(); };
  backends.now = [this] { return io_.now(); };
  backends.read_batch_bytes = std::max<int64_t>(scaled_.InTier(backends.read_batch_bytes), 1);
  if (const int64_t bytes = scaled_.InTier(deployment_.ram_bytes); bytes > 0) {
    auto ram = RamStore::Create(SizeClassBytes(info_.layout), bytes);
    if (!ram) return Fail(ram.error());
    backends.ram = std::move(*ram);
  }
  const Bandwidths& rates = deployment_.bandwidths;
  if (deployment_.disk_bytes > 0) {
    backends.stores.push_back(Backend("disk", Keyring::Reach::kLocal,
                                      MakeStoreContents(scaled_.InTier(deployment_.disk_bytes)),
                                      rates.disk_bytes_per_second));
  }
  if (shared) {
    backends.stores.push_back(
        Backend("remote", Keyring::Reach::kShared, shared, rates.shared_bytes_per_second));
  }
  const EngineOptions options{.kv_cache_bytes = scaled_.InPool(deployment_.pool_bytes),
                              .max_num_seqs = deployment_.max_num_seqs,
                              .max_num_batched_tokens = deployment_.step_tokens};
  return EngineFactory::Create(*this, options, std::move(backends)).map([this](auto engine) {
    engine_ = std::move(engine);
  });
}

Instant Replica::NextEvent() const { return std::min(io_.NextStart(), next_step_at_); }

// Tasks and steps overlap in simulated time, and run here in the order of their starts.
void Replica::Advance() {
  if (io_.NextStart() < next_step_at_) {
    io_.RunNext();
    // A task's work shows at once, so a waiting engine must not look before the task's end.
    if (is_waiting_) next_step_at_ = Instant::max();
    return Wake();
  }
  io_.set_now(next_step_at_);
  is_waiting_ = !engine_->Step(io_.now());
  next_step_at_ = step_ended_at_ = io_.now();
  if (is_waiting_) next_step_at_ = HasWork() ? io_.now() + kIdleTick : Instant::max();
}

bool Replica::Submit(Request request, Instant at) {
  io_.set_now(at);
  Wake();
  return engine_->Submit(std::move(request)).has_value();
}

// The logits are empty: a decoder takes its tokens from the trace.
Result<std::vector<std::span<const float>>> Replica::Execute(std::span<const StepSequence> step) {
  work_.clear();
  for (const StepSequence& sequence : step) {
    work_.push_back({sequence.first_position, static_cast<int32_t>(sequence.tokens.size())});
  }
  io_.Spend(deployment_.cost.StepTime(deployment_.layout, work_) + TimeOfRamCopies());
  return std::vector<std::span<const float>>(
      std::ranges::count(step, true, &StepSequence::wants_logits));
}

// Writes are held to the same rate by the engine's own limit on wear.
StoreBackend Replica::Backend(const char* name, Keyring::Reach reach,
                              std::shared_ptr<StoreContents> contents, int64_t bytes_per_second) {
  const int64_t rate = std::max<int64_t>(scaled_.InTier(bytes_per_second), 1);
  return {.name = name,
          .reach = reach,
          .store = OpenTimedStore(std::move(contents), io_, rate),
          .write_bytes_per_second = rate};
}

// The next step starts now, or when the one under way has ended.
void Replica::Wake() {
  is_waiting_ = false;
  next_step_at_ = std::min(next_step_at_, std::max(io_.now(), step_ended_at_));
}

bool Replica::HasWork() const {
  const EngineStats stats = engine_->stats();
  return stats.requests_running + stats.requests_waiting > 0 ||
         std::ranges::any_of(stats.tiers, &TierStats::pending_blocks);
}

// The engine makes them between steps.
Seconds Replica::TimeOfRamCopies() {
  if (scaled_.InTier(deployment_.ram_bytes) == 0) return {};
  const TierStats ram = engine_->stats().tiers.front();
  const int64_t total_bytes = ram.hit_bytes + ram.written_bytes;
  const int64_t bytes = total_bytes - std::exchange(ram_copied_bytes_, total_bytes);
  const int64_t rate = scaled_.InTier(deployment_.bandwidths.ram_bytes_per_second);
  return Seconds(static_cast<double>(bytes) / std::max<double>(rate, 1) / deployment_.cards);
}

}  // namespace kvkeep::sim
