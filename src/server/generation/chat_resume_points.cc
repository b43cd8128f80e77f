#include "server/generation/chat_resume_points.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

namespace kvkeep {
namespace {

constexpr size_t kMaxBreakpoints = 4;       // As many as Anthropic's API takes.
constexpr const char* kOtherText = "\x01";  // No text is likely to go on like this.

Json OtherMessage(const char* role) { return {{"role", role}, {"content", kOtherText}}; }

std::optional<int32_t> SharedWithNewChat(const ChatPrompt& prompt) {
  const Json& messages = prompt.variables["messages"];
  const auto first_turn = std::find_if(messages.begin(), messages.end(), [](const Json& message) {
    return message["role"] != "system";
  });
  return prompt.SharedWith(first_turn - messages.begin(), {OtherMessage("user")});
}

// The later messages stay, since a template may render the earlier ones otherwise without them.
std::optional<int32_t> SharedUpTo(const ChatPrompt& prompt, TextPosition position) {
  const Json& messages = prompt.variables["messages"];
  if (position.message >= messages.size()) return std::nullopt;
  std::vector<Json> rest(messages.begin() + static_cast<int64_t>(position.message), messages.end());
  auto& text = rest.front()["content"].get_ref<std::string&>();
  text.resize(text.size() - std::min(text.size(), position.bytes_after));
  text += kOtherText;
  return prompt.SharedWith(position.message, rest);
}

// Templates rewrite the generation prompt, drop old reasoning, or move the system's text.
std::optional<int32_t> SharedWithNextTurn(const ChatPrompt& prompt) {
  return prompt.SharedWith(prompt.variables["messages"].size(),
                           {OtherMessage("assistant"), OtherMessage("user")});
}

}  // namespace

std::optional<int32_t> ChatPrompt::SharedWith(size_t num_messages,
                                              const std::vector<Json>& more) const {
  Json other = variables;
  auto& messages = other["messages"].get_ref<Json::array_t&>();
  messages.resize(num_messages);
  messages.insert(messages.end(), more.begin(), more.end());
  const Result<std::vector<Token>> theirs = builder.RenderChat(other).and_then(
      [&](const RenderedChat& rendered) { return builder.FromRendered(rendered, add_special); });
  if (!theirs) return std::nullopt;
  return static_cast<int32_t>(std::ranges::mismatch(tokens, *theirs).in1 - tokens.begin());
}

std::vector<int32_t> FindChatResumePoints(const ChatPrompt& prompt,
                                          std::span<const TextPosition> breakpoints, bool warmed) {
  std::vector<std::optional<int32_t>> shared = {
      SharedWithNewChat(prompt),
      warmed ? SharedUpTo(prompt, {.message = prompt.variables["messages"].size() - 1})
             : SharedWithNextTurn(prompt)};
  for (const TextPosition position :
       breakpoints.last(std::min(breakpoints.size(), kMaxBreakpoints))) {
    shared.push_back(SharedUpTo(prompt, position));
  }
  std::ranges::sort(shared);
  std::vector<int32_t> points;
  for (const std::optional<int32_t> tokens : shared) {
    // The engine has a checkpoint of its own before the prompt's last token.
    if (!tokens || *tokens >= std::ssize(prompt.tokens) - 1) continue;
    const int32_t point = *tokens - 1;  // Another text may join the last shared token.
    if (point - (points.empty() ? 0 : points.back()) >= kMinPointSpacingTokens) {
      points.push_back(point);
    }
  }
  return points;
}

}  // namespace kvkeep
