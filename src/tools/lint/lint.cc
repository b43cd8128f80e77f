// One fault can hide another that comes later in the prompt. So every suspect is repaired at once,
// and each is then put back in turn: those that cost nothing were no faults.
#include "tools/lint/lint.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <unordered_set>
#include <utility>

#include "lib/base/strings.h"
#include "lib/cache/checkpoint_plan.h"
#include "server/text/utf8.h"
#include "tools/lint/body.h"
#include "tools/lint/repair.h"

namespace kvkeep::lint {
namespace {

constexpr size_t kMaxSuspects = 64;
// A fault costs at least this in each request that has it, on average.
constexpr int64_t kLeastTokensLost = 32;
constexpr double kLeastShareLost = 0.005;  // Of the log's tokens. Less may be chance.
constexpr size_t kRequestsThatNameAKind = 9;
constexpr size_t kFindingExcerptBytes = 60;
constexpr int64_t kMemoBytes = int64_t{64} << 20;

uint64_t ChainTokens(uint64_t parent, std::span<const Token> tokens) {
  return Chain(parent,
               std::string_view(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()));
}

// A prompt, as far as a cache cares.
struct Blocks {
  Blocks(uint64_t scope, std::span<const Token> prompt, int32_t block_tokens,
         const DeliveryOptions& delivery)
      : tokens(std::ssize(prompt)), keys{scope}, resume_points(delivery.resume_points) {
    for (; std::ssize(prompt) >= block_tokens; prompt = prompt.subspan(block_tokens)) {
      keys.push_back(ChainTokens(keys.back(), prompt.first(block_tokens)));
    }
  }

  int32_t tokens;
  std::vector<uint64_t> keys;  // Of the empty prefix, and then of each that is whole blocks.
  std::vector<int32_t> resume_points;
};

// What a cache that never evicts would give to prompts that come one after another.
class HitCounter {
 public:
  // With a `state_layout`, which it borrows, a hit must end at a checkpoint.
  HitCounter(int32_t block_tokens, const std::optional<Layout>& state_layout)
      : block_tokens_(block_tokens), state_layout_(state_layout) {}

  // Returns the tokens that hit, or would with a checkpoint.
  int32_t Add(const Blocks& prompt) {
    const auto known = std::partition_point(prompt.keys.begin() + 1, prompt.keys.end(),
                                            [&](uint64_t key) { return keys_.contains(key); });
    keys_.insert(known, prompt.keys.end());
    // The last token is always computed.
    const int32_t blocks =
        std::min<int32_t>(known - prompt.keys.begin() - 1, (prompt.tokens - 1) / block_tokens_);
    usage_.prompt_tokens += prompt.tokens;
    usage_.cached_tokens +=
        (state_layout_ ? Resume(prompt, blocks, *state_layout_) : blocks) * int64_t{block_tokens_};
    return blocks * block_tokens_;
  }

  const Usage& usage() const { return usage_; }

 private:
  // Returns the blocks before the prompt's last checkpoint, and takes those that follow.
  int32_t Resume(const Blocks& prompt, int32_t known_blocks, const Layout& layout) {
    int32_t blocks = known_blocks;
    while (blocks > 0 && !checkpoints_.contains(prompt.keys[blocks])) --blocks;
    CheckpointPlan plan(layout, CheckpointRule::kDefault, prompt.tokens);
    plan.Add(known_blocks * block_tokens_, CheckpointKind::kParted);
    for (const int32_t point : prompt.resume_points) plan.Add(point, CheckpointKind::kResumePoint);
    int32_t position = blocks * block_tokens_;
    while (const auto next = plan.NextAfter(position, position, /*pending=*/nullptr)) {
      position = next->position;
      checkpoints_.insert(prompt.keys[position / block_tokens_]);
    }
    checkpoints_.insert(prompt.keys.back());  // Where a request stops.
    return blocks;
  }

  const int32_t block_tokens_;
  const std::optional<Layout>& state_layout_;
  std::unordered_set<uint64_t> keys_;
  std::unordered_set<uint64_t> checkpoints_;
  Usage usage_;
};

// The server also caches what it generates. This counts the hits that adds, if what follows an
// earlier prompt in a later one is the reply to it.
class ReplyCounter {
 public:
  // Borrows `vocabulary`.
  ReplyCounter(const Vocabulary& vocabulary, int32_t block_tokens)
      : vocabulary_(vocabulary), block_tokens_(block_tokens) {}

  // `cached_tokens` are the prompt's hits without replies.
  void Add(std::span<const Token> prompt, const Blocks& blocks, int32_t cached_tokens) {
    const std::span<const Token> rest = prompt.subspan(cached_tokens);
    for (int32_t tail = 0; tail < std::min<int32_t>(block_tokens_, std::ssize(rest)); ++tail) {
      const uint64_t key =
          ChainTokens(blocks.keys[cached_tokens / block_tokens_], rest.first(tail));
      if (!whole_prompts_.contains(key)) continue;
      const auto end = std::find_if(rest.begin() + tail, rest.end(),
                                    [&](Token token) { return vocabulary_.EndsGeneration(token); });
      const int64_t reply_blocks = end == rest.end() ? 0 : (end - rest.begin()) / block_tokens_;
      extra_cached_tokens_ += reply_blocks * block_tokens_;
      break;
    }
    whole_prompts_.insert(
        ChainTokens(blocks.keys.back(), prompt.last(prompt.size() % block_tokens_)));
  }

  int64_t extra_cached_tokens() const { return extra_cached_tokens_; }

 private:
  const Vocabulary& vocabulary_;
  const int32_t block_tokens_;
  std::unordered_set<uint64_t> whole_prompts_;
  int64_t extra_cached_tokens_ = 0;
};

using Suspect = std::pair<int32_t, uint64_t>;  // An occurrence's grade and site.
using Suspects = std::set<Suspect>;
using Prompts = std::vector<Blocks>;  // Of one request.

Suspect SuspectOf(const Occurrence& occurrence) { return {occurrence.grade, occurrence.site}; }

Suspects Without(Suspects all, const Suspects& some) {
  for (const Suspect& suspect : some) all.erase(suspect);
  return all;
}

class Linter {
 public:
  Linter(const PromptBuilder& prompts, int32_t block_tokens, std::optional<Layout> state_layout)
      : prompts_(prompts.WithMemo(std::make_shared<WordMemo>(kMemoBytes))),
        block_tokens_(block_tokens),
        state_layout_(std::move(state_layout)) {}

  Status Read(std::span<const FiledRequest> log, Results& results) {
    HitCounter hits(block_tokens_, state_layout_);
    ReplyCounter replies(prompts_.vocabulary(), block_tokens_);
    for (const FiledRequest& filed : log) {
      Json body = ParseJson(filed.body).value();
      const Result<TokenizedRequest> request = ReadAnyRequest(Field(body, "The request"), prompts_);
      if (!request) {
        if (request.error().code == ErrorCode::kUnavailable) return Fail(request.error());
        if (results.skipped++ == 0) results.first_skipped = {filed.line, request.error()};
        continue;
      }
      uint64_t scope = 0;
      for (const char* key : {"model", "tenant", "cache_salt"}) {
        scope = Chain(scope, HashOf(Member(body, key)));
      }
      for (const auto& repair : repairs_) repair->Learn({entries_.size(), scope, body});
      Entry& entry = entries_.emplace_back(Entry{&filed, scope});
      for (const std::vector<Token>& prompt : request->prompts) {
        const Blocks& blocks =
            entry.as_sent.emplace_back(scope, prompt, block_tokens_, request->delivery);
        replies.Add(prompt, blocks, hits.Add(blocks));
      }
    }
    results.requests = std::ssize(entries_);
    results.with_replies = results.as_sent = hits.usage();
    results.with_replies.cached_tokens += replies.extra_cached_tokens();
    return {};
  }

  Status Find(Results& results) {
    Suspects faults = FindSuspects();
    Usage best = Measure(faults);
    const std::vector<Suspect> doubtful_first(faults.rbegin(), faults.rend());
    for (const Suspect& suspect : doubtful_first) {
      const Usage without = Measure(Without(faults, {suspect}));
      const int64_t lost = without.missed_tokens() - best.missed_tokens();
      if (lost >= kLeastTokensLost * std::ssize(RequestsWith({suspect}))) continue;
      faults.erase(suspect);
      best = without;
    }

    // The grades of one site are one finding, which must be worth a share of the whole log.
    std::map<uint64_t, Suspects> by_site;
    for (const Suspect& fault : faults) by_site[fault.second].insert(fault);
    std::erase_if(by_site, [&](const auto& site) {
      Suspects others = Without(faults, site.second);
      const Usage without = Measure(others);
      const int64_t lost = without.missed_tokens() - best.missed_tokens();
      if (lost >= kLeastShareLost * results.as_sent.prompt_tokens) return false;
      faults = std::move(others);
      best = without;
      return true;
    });
    results.if_fixed = best;
    for (const auto& [site, parts] : by_site) {
      Finding finding = Describe(parts);
      finding.tokens_lost = Measure(Without(faults, parts)).missed_tokens() - best.missed_tokens();
      finding.if_fixed = Measure(parts);
      results.findings.push_back(std::move(finding));
    }
    std::ranges::stable_sort(results.findings, std::greater(), &Finding::tokens_lost);
    return status_;
  }

 private:
  struct Entry {
    const FiledRequest* filed = nullptr;
    uint64_t scope = 0;
    Prompts as_sent;
    Suspects suspects;
    std::map<Suspects, Prompts> repaired;  // By what was repaired.
  };

  Json Rewrite(size_t index, const ShouldRepair& should_repair) const {
    Json body = ParseJson(entries_[index].filed->body).value();
    for (const auto& repair : repairs_) {
      repair->Apply({index, entries_[index].scope, body}, should_repair);
    }
    return body;
  }

  // Keeps those that most requests have.
  Suspects FindSuspects() {
    std::map<Suspect, int64_t> requests;
    for (size_t index = 0; index < entries_.size(); ++index) {
      Rewrite(index, [&](const Occurrence& occurrence) {
        const Suspect suspect = SuspectOf(occurrence);
        if (entries_[index].suspects.insert(suspect).second) ++requests[suspect];
        return false;
      });
    }
    std::vector<std::pair<Suspect, int64_t>> ranked(requests.begin(), requests.end());
    std::ranges::stable_sort(ranked, std::greater(), &std::pair<Suspect, int64_t>::second);
    ranked.resize(std::min(ranked.size(), kMaxSuspects));
    Suspects suspects;
    for (const auto& [suspect, count] : ranked) suspects.insert(suspect);
    return suspects;
  }

  Suspects Among(const Suspects& suspects, size_t index) const {
    Suspects common;
    std::ranges::set_intersection(entries_[index].suspects, suspects,
                                  std::inserter(common, common.end()));
    return common;
  }

  std::vector<size_t> RequestsWith(const Suspects& suspects) const {
    std::vector<size_t> indexes;
    for (size_t index = 0; index < entries_.size(); ++index) {
      if (!Among(suspects, index).empty()) indexes.push_back(index);
    }
    return indexes;
  }

  // A request stays as it was if the template, or the context, cannot take its repaired form.
  const Prompts& Repaired(size_t index, const Suspects& suspects) {
    Entry& entry = entries_[index];
    if (suspects.empty() || !status_) return entry.as_sent;
    const auto [found, is_new] = entry.repaired.try_emplace(suspects);
    Prompts& repaired = found->second;
    if (!is_new) return repaired;
    const Json body =
        Rewrite(index, [&](const Occurrence& each) { return suspects.contains(SuspectOf(each)); });
    const Result<TokenizedRequest> request = ReadAnyRequest(Field(body), prompts_);
    if (!request) {
      if (request.error().code == ErrorCode::kUnavailable) status_ = Fail(request.error());
      return repaired = entry.as_sent;
    }
    for (const auto& prompt : request->prompts) {
      repaired.emplace_back(entry.scope, prompt, block_tokens_, request->delivery);
    }
    return repaired;
  }

  Usage Measure(const Suspects& repaired) {
    HitCounter hits(block_tokens_, state_layout_);
    for (size_t index = 0; index < entries_.size(); ++index) {
      for (const Blocks& prompt : Repaired(index, Among(repaired, index))) hits.Add(prompt);
    }
    return hits.usage();
  }

  Finding DescribeOne(size_t index, const Suspects& parts) const {
    Finding finding{.line = entries_[index].filed->line};
    std::string text;
    Rewrite(index, [&](const Occurrence& occurrence) {
      if (!parts.contains(SuspectOf(occurrence))) return false;
      if (finding.field.empty()) {
        finding.kind = occurrence.kind;
        finding.field = occurrence.field;
        finding.character = occurrence.character;
      }
      text += occurrence.text;
      return false;
    });
    if (finding.kind == Kind::kVariableText) finding.kind = KindOfText(text);
    const std::string_view start = Trim(text).substr(0, kFindingExcerptBytes);
    finding.excerpt = start.substr(0, WholeCharactersLength(start));
    return finding;
  }

  // By the first request that shows the commonest kind.
  Finding Describe(const Suspects& parts) const {
    const std::vector<size_t> indexes = RequestsWith(parts);
    std::vector<Finding> samples(std::min(indexes.size(), kRequestsThatNameAKind));
    for (size_t i = 0; i < samples.size(); ++i) samples[i] = DescribeOne(indexes[i], parts);
    Finding finding = *std::ranges::max_element(samples, {}, [&](const Finding& sample) {
      return std::ranges::count(samples, sample.kind, &Finding::kind);
    });
    finding.requests = std::ssize(indexes);
    return finding;
  }

  const PromptBuilder prompts_;
  const int32_t block_tokens_;
  const std::optional<Layout> state_layout_;
  const std::array<std::unique_ptr<Repair>, 3> repairs_{MakeHistoryRepair(), MakeTextRepair(),
                                                        MakeToolRepair()};
  std::vector<Entry> entries_;
  Status status_;
};

}  // namespace

Result<Results> Lint(std::span<const FiledRequest> log, const PromptBuilder& prompts,
                     int32_t block_tokens) {
  std::optional<Layout> state_layout;
  if (prompts.model_has_state()) {
    // The model's sizes are not known. With no attention layer, sparse checkpoints are the fewest.
    Result<Layout> layout = Layout::Create({}, block_tokens, /*state_bytes=*/{1});
    if (!layout) return Fail(layout.error());
    state_layout = std::move(*layout);
  }
  Linter linter(prompts, block_tokens, std::move(state_layout));
  Results results;
  return linter.Read(log, results).and_then([&] { return linter.Find(results); }).map([&] {
    return std::move(results);
  });
}

}  // namespace kvkeep::lint
