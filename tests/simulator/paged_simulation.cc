// A user's own loop on a PagedCache: it batches, chunks and preempts as it pleases, and its kernel
// is the fake executor, which works on the step's page tables.
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "lib/base/check.h"
#include "lib/paged/core.h"
#include "simulator/simulation.h"
#include "support/prompts.h"

namespace kvkeep {
namespace {

using std::chrono::milliseconds;

struct Chat {
  std::vector<Token> tokens;
  SequenceOptions options;
  int32_t final_tokens = 0;
  std::optional<SequenceId> id;  // Nothing while it waits, or is swapped out.
  std::string scope;             // In which it was last allocated.
  bool swapped_out = false;
};

class PagedSimulation final : public Simulation {
 public:
  PagedSimulation(uint32_t seed, Coverage& coverage) : Simulation(seed, coverage) {
    const int64_t bytes = AnyBytesFor(32 + Below(300));
    max_tokens_ = layout().LongestSequence(bytes, 1, kContext);
    // A step may be aborted, so it needs a second state to write to.
    options_ = {.model_identity = "fake",
                .kv_cache_bytes = bytes + layout().StateBytes(),
                .tiers = {.ram_bytes = AnyRamBytes()},
                .enable_prefix_caching = tiers_.disk || tiers_.remote || Below(4) > 0,
                .cache_ttl = milliseconds(Below(4) == 0 ? 1 + Below(500) : 0),
                .cache_quota_bytes = {{"b", AnyQuotaBytes()}}};
    Open();
  }

  void Run() {
    for (int32_t round = 0; round < 120; ++round) {
      if (Below(4) == 0) Arrive();
      if (Below(8) == 0) Fork();
      if (Below(20) == 0 && !chats_.empty()) End(Below(chats_.size()));
      if (Below(6) == 0) Disturb();
      if (Below(100) == 0) Restart();
      Step();
    }
    Heal(io_);
    disturbing_ = false;
    for (int32_t step = 0; step < 100'000 && !chats_.empty() && !Failed(); ++step) Step();
    if (Failed()) return;
    EXPECT_TRUE(chats_.empty()) << "a sequence never ended";
    const PagedCacheStats stats = cache_->stats().value();
    EXPECT_EQ(stats.held_bytes + stats.sequences, 0);
    NoteTiers(stats.tiers);
    CheckNothingOutlives(options_.cache_ttl, io_);
    EXPECT_EQ(cache_->stats().value().checkpoint_bytes, 0);
  }

 private:
  static bool Failed() { return testing::Test::HasFailure(); }

  void Open() {
    cache_ = PagedCacheFactory::Create(layout(), options_,
                                       FakeBackends(layout(), options_.tiers, tiers_, io_),
                                       [this](Instant until) { Wait(until); })
                 .value();
  }

  void Spend(Instant::duration time) {
    io_.now += time;
    io_.Run();
  }

  // While Allocate waits for a tier, another thread may erase or reset under its feet.
  void Wait(Instant until) {
    Spend(std::clamp<Instant::duration>(until - io_.now, milliseconds(1), milliseconds(20)));
    if (!allocating_ || !disturbing_ || Below(20) != 0) return;
    allocating_ = false;
    Note("disturbances during a load");
    std::thread([this] { EraseOrReset(); }).join();
  }

  // Most prompts continue a part of an earlier one, often of the same tenant.
  void Arrive() {
    Chat chat{.options = {AnyTenant(), Below(6) == 0 ? "salt" : "", {Below(kContext)}}};
    if (!computed_.empty() && Below(4) > 0) {
      const Chat& earlier = computed_[computed_.size() - 1 - Below(1 + Below(computed_.size()))];
      chat.tokens = earlier.tokens;
      chat.tokens.resize(chat.tokens.size() - Below(chat.tokens.size()) / 4);
      if (Below(3) > 0) chat.options = earlier.options;
    }
    const int32_t more = chat.tokens.empty() ? 1 + Below(80) : Below(20);
    chat.tokens = Join(chat.tokens, Prompt(random_(), more));
    chat.tokens.resize(std::min<size_t>(chat.tokens.size(), max_tokens_));
    chat.final_tokens = std::min<int32_t>(std::ssize(chat.tokens) + Below(12), max_tokens_);
    chats_.push_back(std::move(chat));
  }

  // The two then take tokens of their own.
  void Fork() {
    if (chats_.empty()) return;
    Chat fork = chats_[Below(chats_.size())];
    if (!fork.id) return;
    fork.id = cache_->Fork(*fork.id).value();
    chats_.push_back(std::move(fork));
    Note("forks");
  }

  void Allocate(Chat& chat) {
    chat.scope = ScopeOf(chat.options.tenant, chat.options.cache_salt);
    allocating_ = true;
    const Allocation allocation = cache_->Allocate(chat.tokens, chat.options).value();
    allocating_ = false;
    chat.id = allocation.id;
    int64_t most = 0;
    for (const Chat& other : computed_) {
      if (other.scope != chat.scope) continue;
      const auto parts = std::ranges::mismatch(chat.tokens, other.tokens).in1;
      most = std::max<int64_t>(most, parts - chat.tokens.begin());
    }
    EXPECT_LE(allocation.cached_tokens, most) << "tenants share blocks";
    NoteHit(allocation.cached_tokens);
    if (std::exchange(chat.swapped_out, false) && !allocation.restored_tokens.empty()) {
      Note("swaps");
    }
  }

  void SwapOut(Chat& chat) {
    if (!chat.id) return;
    EXPECT_TRUE(cache_->Free(*std::exchange(chat.id, std::nullopt)));
    chat.swapped_out = true;
  }

  void End(size_t index) {
    SwapOut(chats_[index]);
    chats_.erase(chats_.begin() + index);
  }

  // Of the first few chats. When they do not fit, the last that holds blocks is swapped out, and
  // when the first is alone it takes fewer tokens.
  PagedStep BeginStep() {
    std::vector<StepPart> parts;
    for (size_t i = 0, count = 1 + Below(4); i < std::min(count, chats_.size()); ++i) {
      if (!chats_[i].id) Allocate(chats_[i]);
      const SequenceLength length = cache_->Length(*chats_[i].id).value();
      // A step that passes a checkpoint is as right as one that ends there.
      const int32_t end = Below(4) == 0 ? length.tokens : length.chunk_end;
      parts.push_back({*chats_[i].id, std::min(end - length.computed_tokens, 1 + Below(80))});
    }
    for (size_t last = chats_.size() - 1;;) {
      Result<PagedStep> step = cache_->BeginStep(parts);
      if (step) return std::move(*step);
      KVKEEP_CHECK(step.error().code == ErrorCode::kOverloaded);
      Note("steps that did not fit");
      if (last == 0) {
        KVKEEP_CHECK(parts[0].tokens > 1);
        parts[0].tokens /= 2;
      } else {
        parts.resize(std::min(parts.size(), last));
        SwapOut(chats_[last--]);
      }
    }
  }

  void Step() {
    Spend(milliseconds(1));
    if (chats_.empty()) return;
    PagedStep step = BeginStep();
    for (int32_t layer = 0; layer < std::ssize(layout().layers()); ++layer) {
      EXPECT_TRUE(step.MapLayer(layer));
    }
    for (int32_t layer = 0; layer < std::ssize(layout().state_layers()); ++layer) {
      EXPECT_TRUE(step.MapState(layer));
    }
    if (disturbing_ && Below(30) == 0) Disturb();
    const std::vector<StepSequence> views(step.sequences().begin(), step.sequences().end());
    const std::vector<std::span<const float>> logits = model_.Execute(views).value();
    Spend(milliseconds(step.rows()));
    if (Below(15) == 0) {
      Note("aborted steps");
      return;
    }
    EXPECT_TRUE(step.Commit());
    // From the last, so that a chat which ends moves none that is still to come.
    auto row = logits.rbegin();
    for (size_t index = views.size(); index-- > 0;) {
      const Chat& chat = chats_[index];
      const int32_t end = views[index].first_position + std::ssize(views[index].tokens);
      if (end % layout().block_tokens() <= std::ssize(views[index].tokens)) {
        computed_.emplace_back(chat).tokens.resize(end);
      }
      if (views[index].wants_logits) Decode(index, *row++);
    }
    PagedCacheFactory::CheckInvariants(*cache_);
  }

  void Decode(size_t index, std::span<const float> logits) {
    Chat& chat = chats_[index];
    EXPECT_EQ(logits[model_.Expected(chat.tokens, 1).front()], 1) << "wrong logits";
    if (std::ssize(chat.tokens) == chat.final_tokens) return End(index);
    chat.tokens.push_back(Below(FakeExecutor::kVocabSize));
    EXPECT_TRUE(cache_->Extend(*chat.id, std::span(chat.tokens).last(1)));
  }

  void Disturb() {
    const int32_t fault = Below(14);
    if (fault < 2) EraseOrReset();
    DisturbTiers(fault, io_);
  }

  void EraseOrReset() {
    if (Below(2) == 0) return Erase(AnyTenant());
    EXPECT_TRUE(cache_->ResetPrefixCache());
  }

  // A prompt that arrives at the very time of an erasure counts as earlier, so time moves on.
  void Erase(const std::string& tenant) override {
    EXPECT_TRUE(cache_->Erase(tenant));
    ++erasures_[tenant];
    Spend(milliseconds(1));
  }

  int64_t BytesInMemory() override { return BytesInMemoryOf(cache_->stats().value()); }

  // The stores first hear of any erasure, since there is no ledger here. The last step's blocks
  // may then be lost, and the cache closes with sequences in it.
  void Restart() {
    Heal(io_);
    EXPECT_TRUE(cache_->Flush());
    NoteTiers(cache_->stats().value().tiers);
    MaybeFillStores();
    disturbing_ = false;
    Step();
    disturbing_ = true;
    cache_.reset();
    for (Chat& chat : chats_) chat.id.reset();
    Open();
    Note("restarts");
  }

  FakeIo io_;
  PagedCacheOptions options_;
  int32_t max_tokens_ = 0;
  std::unique_ptr<PagedCache> cache_;
  std::vector<Chat> chats_;     // In order of precedence.
  std::vector<Chat> computed_;  // Each prefix that a step committed, if it may have filled a block.
  bool allocating_ = false;
  bool disturbing_ = true;
};

}  // namespace

void SimulatePagedCache(uint32_t seed, Coverage& coverage) {
  PagedSimulation(seed, coverage).Run();
}

}  // namespace kvkeep
