#include "support/checked_decoders.h"

#include <random>
#include <span>
#include <utility>

#include "lib/base/check.h"

namespace kvkeep {
namespace {

template <typename Base>
class Checked : public Base {
 public:
  Checked(const FakeExecutor& model, std::shared_ptr<CheckedReply> reply)
      : model_(model), reply_(std::move(reply)) {}

  void Admitted() override { KVKEEP_CHECK(!std::exchange(reply_->admitted, true)); }
  void Finish(const Outcome& outcome) override {
    KVKEEP_CHECK(!std::exchange(reply_->outcome, outcome));
  }

 protected:
  CheckedReply& reply() const { return *reply_; }

  // Returns the likeliest token plus `shift`.
  Token Check(size_t branch, std::span<const float> logits, int32_t shift) const {
    KVKEEP_CHECK(reply_->admitted && !reply_->outcome);
    const Token expected = model_.Expected(reply_->paths.at(branch), 1, reply_->bound).front();
    if (logits[expected] != 1) ++reply_->wrong_logits;
    return (expected + shift) % FakeExecutor::kVocabSize;
  }

 private:
  const FakeExecutor& model_;
  std::shared_ptr<CheckedReply> reply_;
};

class ShiftedDecoder final : public Checked<Decoder> {
 public:
  ShiftedDecoder(const FakeExecutor& model, std::shared_ptr<CheckedReply> reply, int32_t shift)
      : Checked(model, std::move(reply)), shift_(shift) {}

  Choice Next(std::span<const float> logits) override {
    Token token = Check(0, logits, shift_);
    std::vector<Token>& path = reply().paths.front();
    const int32_t period = reply().period;
    if (period > 0 && period <= std::ssize(path) && (token + 1) % reply().lapse_odds != 0) {
      token = path[path.size() - period];
    }
    path.push_back(token);
    return {.token = token, .stop = ++reply().steps == reply().stop_at_step};
  }

  std::optional<Choice> NextBy(std::span<const float> logits,
                               std::chrono::steady_clock::time_point /*until*/) override {
    if (deferred_++ < reply().deferrals) return std::nullopt;
    deferred_ = 0;
    return Next(logits);
  }

 private:
  int32_t shift_;
  int32_t deferred_ = 0;
};

class WanderingBeams final : public Checked<BeamDecoder> {
 public:
  WanderingBeams(const FakeExecutor& model, std::shared_ptr<CheckedReply> reply, int32_t width,
                 uint32_t seed)
      : Checked(model, std::move(reply)), width_(width), wanders_(seed != 0), random_(seed) {}

  int32_t width() const override { return width_; }

  std::vector<Branch> Next(std::span<const std::span<const float>> logits) override {
    KVKEEP_CHECK(logits.size() == reply().paths.size());
    std::vector<Branch> branches;
    std::vector<std::vector<Token>> paths;
    for (int32_t i = 0; i < width_; ++i) {
      const size_t parent = (wanders_ ? random_() : i) % logits.size();
      branches.push_back({static_cast<int32_t>(parent), Check(parent, logits[parent], i)});
      paths.emplace_back(reply().paths[parent]).push_back(branches.back().token);
    }
    reply().paths = std::move(paths);
    ++reply().steps;
    return branches;
  }

 private:
  int32_t width_;
  bool wanders_;
  std::mt19937 random_;
};

std::shared_ptr<CheckedReply> NewReply(const Request& request) {
  return std::make_shared<CheckedReply>(CheckedReply{
      .paths = {request.prompt}, .bound = request.context_bound.value_or(ContextBound{})});
}

}  // namespace

CheckedReplies AddCheckedDecoders(Request& request, const FakeExecutor& model, int32_t count) {
  CheckedReplies replies;
  for (int32_t i = 0; i < count; ++i) {
    (i == 0 ? request.decoder : request.forks.emplace_back()) =
        std::make_unique<ShiftedDecoder>(model, replies.emplace_back(NewReply(request)), i);
  }
  return replies;
}

CheckedReplies AddCheckedBeams(Request& request, const FakeExecutor& model, int32_t width,
                               uint32_t seed) {
  CheckedReplies replies = {NewReply(request)};
  request.beam_decoder = std::make_unique<WanderingBeams>(model, replies.front(), width, seed);
  return replies;
}

}  // namespace kvkeep
