#include "server/chat/reply_constraint.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <deque>
#include <limits>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/llama/grammar_sampler.h"
#include "server/text/utf8.h"

namespace kvkeep {
namespace {

constexpr size_t kTokensCheckedAtOnce = 128;

constexpr size_t kTokensCheckedFirst = 256;
constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

std::vector<Token> AllTokens(size_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

std::vector<Token> LikeliestTokens(std::span<const float> scores) {
  const auto score = [&](Token token) {
    return std::isnan(scores[token]) ? kRuledOut : scores[token];
  };
  const std::vector<Token> tokens = AllTokens(scores.size());
  std::vector<Token> likeliest(std::min(tokens.size(), kTokensCheckedFirst));
  std::partial_sort_copy(
      tokens.begin(), tokens.end(), likeliest.begin(), likeliest.end(),
      [&](Token a, Token b) { return score(a) > score(b) || (score(a) == score(b) && a < b); });
  return likeliest;
}

}  // namespace

// A draw that is refused is drawn again from fewer tokens, which leaves the odds among the allowed
// ones as they were.
std::vector<Token> TokenSearch::Next(Sampler& sampler, std::span<const float> logits,
                                     const std::vector<Token>& allowed) {
  if ((asked_ == Asked::kFirstDraw || asked_ == Asked::kSecondDraw) && !allowed.empty()) {
    chosen_ = allowed.front();
    return {};
  }
  const std::span<const float> scores = sampler.Scores(logits);
  std::vector<float> kept;
  switch (asked_) {
    case Asked::kNothing:
      asked_ = Asked::kFirstDraw;
      return {sampler.Choose(scores)};
    case Asked::kFirstDraw:
      asked_ = Asked::kLikeliest;
      return likeliest_ = LikeliestTokens(scores);
    case Asked::kLikeliest:
      asked_ = Asked::kSecondDraw;
      kept.assign(scores.begin(), scores.end());
      for (const Token token : likeliest_) kept[token] = kRuledOut;
      for (const Token token : allowed) kept[token] = scores[token];
      return {sampler.Choose(kept)};
    case Asked::kSecondDraw:
      asked_ = Asked::kAll;
      return AllTokens(scores.size());
    case Asked::kAll:
      kept.reserve(allowed.size());
      for (const Token token : allowed) kept.push_back(scores[token]);
      if (!allowed.empty()) chosen_ = allowed[sampler.Choose(kept)];
  }
  return {};
}

// Finds which of some candidates can follow the reply so far.
class ReplyConstraint::Check {
 public:
  Check(const Vocabulary& vocabulary, std::shared_ptr<const ReplySyntax> syntax,
        const std::string& gbnf)
      : vocabulary_(vocabulary),
        syntax_(std::move(syntax)),
        grammar_(GrammarSampler::Create(vocabulary, gbnf)) {}

  void Add(Token token) { unread_.push_back(token); }

  void Begin(std::vector<Token> candidates) {
    tokens_ = std::move(candidates);
    checked_ = allowed_ = 0;
  }

  // Does one piece of the work, and returns whether it is all done.
  bool Advance() {
    if (!grammar_) return true;
    if (!unread_.empty()) {
      Read(unread_.front());
      unread_.pop_front();
      return false;
    }
    const size_t end = std::min(checked_ + kTokensCheckedAtOnce, tokens_.size());
    std::vector<Token> batch(tokens_.begin() + std::exchange(checked_, end), tokens_.begin() + end);
    grammar_->Filter(batch);
    for (const Token token : batch) {
      if (IsText(token)) tokens_[allowed_++] = token;
    }
    return checked_ == tokens_.size();
  }

  Result<std::vector<Token>> TakeAllowed() {
    if (!grammar_) return Fail(grammar_.error());
    tokens_.resize(allowed_);
    return std::move(tokens_);
  }

  std::atomic<bool> abandoned = false;

 private:
  void Read(Token token) {
    if (const Status read = grammar_->Accept(token); !read) grammar_ = Fail(read.error());
    unfinished_character_ += vocabulary_.Piece(token);
    unfinished_character_.erase(0, WholeCharactersLength(unfinished_character_));
  }

  // The client must get the characters that the grammar saw. libllama would also pass control
  // tokens, which are hidden, ill-formed UTF-8, which is replaced, and whatever follows a zero
  // byte.
  bool IsText(Token token) const {
    if (vocabulary_.EndsGeneration(token)) return unfinished_character_.empty();
    const std::string piece = vocabulary_.Piece(token);
    if (vocabulary_.IsControl(token) && !syntax_->IsMark(piece)) return false;
    const std::string bytes = unfinished_character_ + piece;
    const std::string_view whole = std::string_view(bytes).substr(0, WholeCharactersLength(bytes));
    return piece.find('\0') == std::string::npos && ToValidUtf8(whole) == whole;
  }

  const Vocabulary& vocabulary_;
  const std::shared_ptr<const ReplySyntax> syntax_;
  Result<GrammarSampler> grammar_;
  std::deque<Token> unread_;  // Of the reply, and not yet given to the grammar.
  std::string unfinished_character_;
  // The candidates. The first `allowed_` are those of the first `checked_` that may come next.
  std::vector<Token> tokens_;
  size_t checked_ = 0;
  size_t allowed_ = 0;
};

ReplyConstraint::ReplyConstraint(const Vocabulary& vocabulary,
                                 std::shared_ptr<const ReplySyntax> syntax, const Grammar& grammar,
                                 IdleThread& idle_thread)
    : vocabulary_(vocabulary),
      syntax_(std::move(syntax)),
      idle_thread_(grammar.is_slow ? &idle_thread : nullptr) {
  if (grammar.triggers.empty()) {
    check_ = std::make_shared<Check>(vocabulary, syntax_, grammar.gbnf);
  } else {
    watch_.emplace(*syntax_, grammar);
  }
}

ReplyConstraint::~ReplyConstraint() {
  if (check_) check_->abandoned = true;
}

bool ReplyConstraint::Choose(Sampler& sampler, std::span<const float> logits, Instant until) {
  if (awaits_trigger() && DrawFreely(sampler, logits)) return true;
  while (std::chrono::steady_clock::now() < until) {
    Result<std::vector<Token>> allowed;
    if (checking_) {
      if (!Finish(until)) return false;
      allowed = check_->TakeAllowed();
    }
    if (!allowed) {
      // libllama's reason is left out, since it may quote the reply.
      status_ = Fail(ErrorCode::kInternal, "llama.cpp could not follow the schema's grammar");
      return true;
    }
    std::vector<Token> candidates = search_.Next(sampler, logits, *allowed);
    checking_ = !candidates.empty();
    if (!checking_) return true;
    Begin(std::move(candidates));
  }
  return false;
}

void ReplyConstraint::Accept(Token token) {
  search_ = {};
  if (!awaits_trigger()) return check_->Add(token);
  const std::string piece = vocabulary_.Piece(token);
  if (vocabulary_.IsControl(token) && !syntax_->IsMark(piece)) return;
  const std::optional<TriggerWatch::Match> match = watch_->Find(piece);
  if (!match || match->end < piece.size()) return watch_->Add(piece);
  check_ = std::make_shared<Check>(vocabulary_, syntax_, watch_->GbnfAfter("", *match->trigger));
}

// A token that goes on past the trigger, such as `>[{`, is the first that the grammar checks. No
// grammar can begin inside a character, so after such a token the call is left alone.
bool ReplyConstraint::DrawFreely(Sampler& sampler, std::span<const float> logits) {
  const Token token = sampler.Choose(sampler.Scores(logits));
  drawn_ = token;
  const std::string piece = vocabulary_.Piece(token);
  const std::optional<TriggerWatch::Match> match = watch_->Find(piece);
  if (!match || match->end == piece.size()) return true;
  const std::string head = piece.substr(0, match->end);
  if (ToValidUtf8(head) != head) return true;
  check_ = std::make_shared<Check>(vocabulary_, syntax_, watch_->GbnfAfter(head, *match->trigger));
  search_.SkipFirstDraw();
  checking_ = true;
  Begin({token});
  return false;
}

void ReplyConstraint::Begin(std::vector<Token> candidates) {
  check_->Begin(std::move(candidates));
  if (idle_thread_ == nullptr) return;
  const auto done = std::make_shared<std::promise<void>>();
  done_ = done->get_future();
  idle_thread_->Post([check = check_, done] {
    if (!check->abandoned && !check->Advance()) return false;
    done->set_value();
    return true;
  });
}

// Waiting for the idle thread leaves it a core.
bool ReplyConstraint::Finish(Instant until) {
  if (idle_thread_ != nullptr) return done_.wait_until(until) == std::future_status::ready;
  while (!check_->Advance()) {
    if (std::chrono::steady_clock::now() >= until) return false;
  }
  return true;
}

}  // namespace kvkeep
