#include "lib/policy/request_history.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

namespace kvkeep {

// The chain becomes shared prefixes, a body and a tail, each of which may be missing.
void RequestHistory::Use(std::span<const uint64_t> hashes, KeySpan span, bool is_lookup) {
  Runs& runs = tree_.runs();
  ReadChain(hashes, span);
  const size_t known_end = FindPasts();
  const size_t body_begin = BodyBegin(known_end, span);
  const bool adds_blocks = known_end < chain_.size();
  RunTraits traits;
  uint64_t abandoned_turn = 0;
  if (body_begin < known_end) {
    const uint32_t past = tree_.run_of(chain_[known_end - 1]);
    // A further look-up of a request that is under way is no new turn.
    traits = runs.is_waiting(past) ? runs.NextTurn(past) : runs.traits(past);
    // A key that is asked for by itself, such as a probe, tells nothing of conversations.
    if (runs.is_waiting(past) && chain_.size() > 1) runs.model().ObserveGap(traits.gap);
    if (adds_blocks) abandoned_turn = notes_[past].turn;
  }
  traits.kind = RunKind::kBody;
  if (known_end > 0) {
    const uint32_t past = tree_.run_of(chain_[known_end - 1]);
    traits.branches = notes_[past].taken < tree_.node(past).size;
  }
  // What the request's earlier look-ups added counts too.
  const size_t added_before = std::max(traits.added_blocks, 1) - 1;
  traits.added_blocks =
      static_cast<int32_t>(chain_.size() - known_end + std::min(added_before, known_end)) + 1;
  traits.prompt_blocks = static_cast<int32_t>(chain_.size());
  CutShared(body_begin);
  pieces_.push_back({chain_.size() - (adds_blocks ? 1 : 0), traits});
  traits.kind = RunKind::kTail;
  pieces_.push_back({chain_.size(), traits});

  LearnFromPasts();
  for (size_t begin = 0; const Piece& piece : pieces_) {
    if (piece.end == begin) continue;
    const uint32_t run =
        tree_.OpenRun(piece.traits, std::span(chain_).subspan(begin, piece.end - begin),
                      begin > 0 ? chain_[begin - 1] : kNoId, begin);
    GrowTo(notes_, run) = {.turn = call_, .looked_up = is_lookup};
    begin = piece.end;
  }
  LeavePasts(abandoned_turn);
  Trim();
}

void RequestHistory::Renew(std::span<const uint64_t> hashes, ReplyTraits reply) {
  ReadChain(hashes, KeySpan::kWhole);
  KeyId before = kNoId;
  KeyId before_new = kNoId;
  size_t new_keys = 0;  // They move to the front of the chain.
  for (const KeyId id : chain_) {
    if (!tree_.is_known(id)) {
      if (new_keys == 0) before_new = before;
      chain_[new_keys++] = id;
    } else if (const uint32_t run = tree_.run_of(id); notes_[run].call != call_) {
      // A run that came with no parent gets one here. Those above `before` have been visited.
      if (before != kNoId && tree_.Before(id) == kNoId) tree_.SetParent(run, before);
      VisitPath(run);
    }
    before = id;
  }
  if (new_keys > 0) {
    RunTraits traits{.added_blocks = static_cast<int32_t>(new_keys) + 1,
                     .prompt_blocks = static_cast<int32_t>(new_keys)};
    bool looked_up = false;
    if (before_new != kNoId) {
      const RunTraits& above = tree_.runs().traits(tree_.run_of(before_new));
      if (above.kind != RunKind::kShared) (traits = above).kind = RunKind::kReply;
      looked_up = notes_[tree_.run_of(before_new)].looked_up;
    }
    const uint32_t run = tree_.OpenRun(traits, std::span(chain_).first(new_keys), before_new,
                                       before_new != kNoId ? tree_.depth(before_new) + 1 : 0);
    GrowTo(notes_, run) = {.looked_up = looked_up};
    visited_.push_back(run);
    shadow_.CountNewBlocks(static_cast<int64_t>(new_keys));
  }
  for (const uint32_t run : std::views::reverse(visited_)) {
    RunTraits traits = tree_.runs().traits(run);
    if (traits.kind == RunKind::kAbandoned) traits.kind = RunKind::kBody;
    if (traits.kind != RunKind::kShared) {
      traits.ending = reply.ending;
      traits.reply_tokens = reply.tokens;
    }
    Restart(run, traits);
    notes_[run].turn = call_;
    shadow_.Renew(run, tree_.node(run).size);
  }
  Trim();
}

// Begins a call. A key that comes twice counts once.
void RequestHistory::ReadChain(std::span<const uint64_t> hashes, KeySpan span) {
  ++call_;
  chain_.clear();
  visited_.clear();
  pieces_.clear();
  tree_.FindOrAdd(hashes, chain_);
  size_t distinct = 0;
  for (const KeyId id : chain_) {
    if (Mark(id)) chain_[distinct++] = id;
  }
  chain_.resize(distinct);
  if (span == KeySpan::kWhole || !tree_.is_known(chain_.front())) return;
  std::ranges::reverse(chain_);
  for (KeyId id = tree_.Before(chain_.back()); id != kNoId && Mark(id); id = tree_.Before(id)) {
    chain_.push_back(id);
  }
  std::ranges::reverse(chain_);
}

// These two return whether the call has not seen it before.

bool RequestHistory::Mark(KeyId id) {
  const auto mark = static_cast<uint32_t>(call_ % UINT32_MAX) + 1;
  return std::exchange(GrowTo(marks_, id), mark) != mark;
}

bool RequestHistory::Visit(uint32_t run) {
  if (std::exchange(notes_[run].call, call_) == call_) return false;
  visited_.push_back(run);
  return true;
}

// Notes what the chain takes from each run. Returns where its known keys end.
size_t RequestHistory::FindPasts() {
  size_t known_end = 0;
  for (size_t i = 0; i < chain_.size(); ++i) {
    if (!tree_.is_known(chain_[i])) continue;
    const uint32_t run = tree_.run_of(chain_[i]);
    Note& note = notes_[run];
    if (Visit(run)) {
      note.taken = note.held = 0;
      note.first = i;
    }
    ++note.taken;
    note.held += tree_.is_held(chain_[i]) ? 1 : 0;
    note.last = chain_[i];
    known_end = i + 1;
  }
  return known_end;
}

// A request that takes up most of an earlier body is its next turn, and the body is its own. One
// that takes up less, and goes on otherwise, has only branched from it.
size_t RequestHistory::BodyBegin(size_t known_end, KeySpan span) const {
  if (known_end == 0) return 0;
  const Runs& runs = tree_.runs();
  const uint32_t past = tree_.run_of(chain_[known_end - 1]);
  const RunKind kind = runs.traits(past).kind;
  const bool branches = known_end < chain_.size() && kind != RunKind::kReply &&
                        2 * notes_[past].taken < tree_.node(past).size;
  if (kind == RunKind::kShared || branches) return known_end;
  // A prompt that is looked up in parts has left its earlier ones under way.
  const bool joins_parts = span == KeySpan::kPart && kind != RunKind::kAbandoned;
  size_t begin = notes_[past].first;
  for (const uint32_t run : std::views::reverse(visited_)) {
    const bool is_same =
        notes_[run].turn == notes_[past].turn || (joins_parts && !runs.is_waiting(run));
    if (is_same && runs.traits(run).kind != RunKind::kShared)
      begin = std::min(begin, notes_[run].first);
  }
  return begin;
}

// Neighbours stay apart unless their pasts are alike.
void RequestHistory::CutShared(size_t end) {
  const Runs& runs = tree_.runs();
  const auto past_of = [&](uint32_t run) {
    return std::pair(notes_[run].turn,
                     std::bit_width(static_cast<uint32_t>(runs.traits(run).turns)));
  };
  uint32_t previous = kNoId;
  for (const uint32_t run : visited_) {
    if (notes_[run].first >= end) break;
    if (previous != kNoId && past_of(previous) == past_of(run)) continue;
    if (previous != kNoId) pieces_.back().end = notes_[run].first;
    pieces_.push_back({end, runs.NextTurn(run)});
    pieces_.back().traits.kind = RunKind::kShared;
    previous = run;
  }
}

void RequestHistory::LearnFromPasts() {
  int64_t hits = 0;
  int64_t lru_hits = 0;
  int64_t known = 0;
  shadow_.EvictDownTo(tree_.held_keys());
  for (const uint32_t run : visited_) {
    const Note& note = notes_[run];
    // What a request under way has yet to compute is no miss of either's.
    const bool is_waiting = tree_.runs().is_waiting(run);
    known += note.taken;
    hits += is_waiting ? note.held : note.taken;
    lru_hits += is_waiting ? shadow_.Take(run, note.taken) : note.taken;
    tree_.runs().EndWait(run, note.taken, /*used=*/true);
  }
  shadow_.Compare(hits, lru_hits, known, std::ssize(chain_));
}

// What is left of each run now follows the last key that was taken from it.
void RequestHistory::LeavePasts(uint64_t abandoned_turn) {
  for (const uint32_t run : visited_) {
    if (tree_.node(run).size == 0) {
      Close(run);
      continue;
    }
    tree_.SetParent(run, notes_[run].last);
    RunTraits traits = tree_.runs().traits(run);
    if (notes_[run].turn != abandoned_turn || traits.kind == RunKind::kShared) continue;
    // A request that is still under way has not abandoned it.
    if (!tree_.runs().is_waiting(run)) continue;
    traits.kind = RunKind::kAbandoned;
    Restart(run, traits);
  }
}

// Visits the run and those above it, and lists them from the top.
void RequestHistory::VisitPath(uint32_t run) {
  const auto begin = std::ssize(visited_);
  while (Visit(run) && tree_.ParentOf(run) != kNoId) run = tree_.run_of(tree_.ParentOf(run));
  std::reverse(visited_.begin() + begin, visited_.end());
}

void RequestHistory::Restart(uint32_t run, const RunTraits& traits) {
  tree_.runs().StartWait(run, traits, tree_.node(run).size);
  for (size_t tier = 0; tier < kCacheTiers; ++tier) {
    if (tree_.node(run).candidates[tier] > 0) tree_.queue(CacheTier(tier)).Nominate(run);
  }
}

void RequestHistory::Close(uint32_t run) {
  shadow_.Take(run, INT32_MAX);
  tree_.CloseRun(run);
}

void RequestHistory::Trim() {
  for (uint32_t run = tree_.Trim(); run != kNoId; run = tree_.Trim()) {
    if (tree_.node(run).size == 0) Close(run);
  }
}

}  // namespace kvkeep
