// Reasoning as a block between two tags, which only white space may precede:
//
//   <think>...</think>     most models
//   [THINK]...[/THINK]     Mistral's
#include "server/chat/reasoning_format.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

struct ReasoningTags {
  std::string_view open;
  std::string_view close;
  // Templates write line breaks of their own inside the block and after it.
  bool has_line_breaks = false;
  // They do not read `reasoning_content`, so the block goes back as a part of the text.
  bool is_content = false;
};

class TagsParser final : public ReasoningParser {
 public:
  TagsParser(const ReasoningTags& tags, ReplySyntax::Reasoning reasoning) : tags_(tags) {
    if (reasoning == ReplySyntax::Reasoning::kMayOpen) state_ = State::kBefore;
    if (reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) state_ = State::kInside;
  }

  void Flush() override {
    AppendSpan(spans_, is_open() ? ReplySpan::Kind::kReasoning : ReplySpan::Kind::kText,
               TakeHeld());
  }

  bool is_open() const override { return state_ == State::kInside; }

 private:
  enum class State { kBefore, kInside, kAfter, kAnswer };

  void Add(char byte) override {
    if (state_ == State::kInside) return AddInside(byte);
    if (state_ == State::kAfter && IsTemplates(byte)) return;
    if (state_ != State::kBefore) {
      state_ = State::kAnswer;
      return AppendSpan(spans_, ReplySpan::Kind::kText, {&byte, 1});
    }
    (mark_.empty() && Trim({&byte, 1}).empty() ? space_ : mark_) += byte;
    if (mark_ == tags_.open) {
      state_ = State::kInside;
      TakeHeld();
    } else if (!tags_.open.starts_with(mark_)) {
      state_ = State::kAnswer;
      Flush();
    }
  }

  // Line breaks at the start of the reasoning are dropped, and the others are held back until more
  // reasoning follows.
  void AddInside(char byte) {
    if (mark_.empty() && IsTemplates(byte)) {
      if (has_reasoning_) space_ += byte;
      return;
    }
    mark_ += byte;
    if (mark_ == tags_.close) {
      TakeHeld();
      state_ = State::kAfter;
    } else if (!tags_.close.starts_with(mark_)) {
      // Only the first byte is known to be no mark. The rest may begin one.
      has_reasoning_ = true;
      const std::string rest = mark_.substr(1);
      mark_.resize(1);
      Flush();
      Append(rest);
    }
  }

  bool IsTemplates(char byte) const { return byte == '\n' && tags_.has_line_breaks; }
  std::string TakeHeld() { return std::exchange(space_, {}) + std::exchange(mark_, {}); }

  const ReasoningTags tags_;
  State state_ = State::kAnswer;
  std::string space_;  // Held back, until it is known whether a mark follows.
  std::string mark_;   // What may be the start of one, after `space_`.
  bool has_reasoning_ = false;
};

class TaggedReasoning final : public ReasoningFormat {
 public:
  explicit TaggedReasoning(const ReasoningTags& tags) : tags_(tags) {}

  bool Detect(std::string_view source) const override {
    return source.find(tags_.open) != std::string_view::npos ||
           source.find(tags_.close) != std::string_view::npos;
  }

  bool IsMark(std::string_view piece) const override {
    return piece == tags_.open || piece == tags_.close;
  }

  void PrepareMessage(Json& message) const override {
    const std::string reasoning = tags_.is_content ? message.value("reasoning_content", "") : "";
    if (reasoning.empty()) return;
    message["content"] =
        fmt::format("{}{}{}{}", tags_.open, reasoning, tags_.close, message.value("content", ""));
    message.erase("reasoning_content");
  }

  ReplySyntax::Reasoning After(std::string_view prompt) const override {
    using enum ReplySyntax::Reasoning;
    if (Trim(prompt).ends_with(tags_.close)) return kNone;
    return Trim(prompt).ends_with(tags_.open) ? kOpenedByPrompt : kMayOpen;
  }

  // A tag in an earlier message says nothing of this one.
  ReplySyntax::Reasoning AfterBegun(std::string_view prompt,
                                    std::string_view begun) const override {
    using enum ReplySyntax::Reasoning;
    begun = Trim(begun);
    prompt = Trim(prompt);
    if (begun.empty()) return After(prompt);
    if (begun.find(tags_.close) != std::string_view::npos) return kNone;
    if (prompt.ends_with(begun)) prompt.remove_suffix(begun.size());
    return begun.starts_with(tags_.open) || After(prompt) == kOpenedByPrompt ? kOpenedByPrompt
                                                                             : kNone;
  }

  std::string End(const ReplySyntax& /*syntax*/) const override {
    return fmt::format("{}{}", tags_.has_line_breaks ? "\n" : "", tags_.close);
  }

  std::unique_ptr<ReasoningParser> NewParser(const ReplySyntax& syntax) const override {
    return std::make_unique<TagsParser>(tags_, syntax.reasoning);
  }

  std::string ReasoningGrammar(const ReplySyntax& syntax, GrammarWriter& writer) const override {
    std::string rest =
        fmt::format("{} {} {}", writer.TextWithout(tags_.close), GbnfLiteral(tags_.close),
                    tags_.has_line_breaks ? R"("\n"{0,2})" : "");
    if (syntax.reasoning == ReplySyntax::Reasoning::kOpenedByPrompt) return rest;
    return fmt::format("({} {})?", GbnfLiteral(tags_.open), rest);
  }

 private:
  const ReasoningTags tags_;
};

}  // namespace

const ReasoningFormat& ThinkTags() {
  static const TaggedReasoning kFormat({"<think>", "</think>", /*has_line_breaks=*/true});
  return kFormat;
}

const ReasoningFormat& MistralThinkTags() {
  static const TaggedReasoning kFormat(
      {.open = "[THINK]", .close = "[/THINK]", .is_content = true});
  return kFormat;
}

std::span<const ReasoningFormat* const> ReasoningFormats() {
  static const std::array kFormats = {&HarmonyChannels(), &MistralThinkTags(), &ThinkTags()};
  return kFormats;
}

}  // namespace kvkeep
