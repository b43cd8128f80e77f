#include "server/text/resume_points.h"

#include <algorithm>
#include <optional>
#include <string>

#include "lib/base/strings.h"

namespace kvkeep {
namespace {

// The last question, the answer before it, and the question before that.
constexpr int32_t kLastTurns = 3;
constexpr size_t kSoughtBytes = 64;

// The first token after `text`, which is known by its last bytes: templates trim and add to it.
std::optional<int32_t> EndOfText(const Vocabulary& vocabulary, std::span<const Token> prompt,
                                 std::string_view text) {
  if (text.empty()) return std::nullopt;
  const std::string_view ending = text.substr(text.size() - std::min(text.size(), kSoughtBytes));
  std::string seen;
  for (int32_t position = 0; position < std::ssize(prompt); ++position) {
    const size_t from = std::max(seen.size(), text.size()) - ending.size();
    seen += vocabulary.Piece(prompt[position]);
    if (seen.find(ending, from) != std::string::npos) return position + 1;
  }
  return std::nullopt;
}

}  // namespace

std::vector<int32_t> FindResumePoints(const Vocabulary& vocabulary, std::span<const Token> prompt,
                                      std::string_view system_text) {
  std::vector<int32_t> points;
  for (int32_t position = 0; position < std::ssize(prompt); ++position) {
    if (!vocabulary.EndsGeneration(prompt[position])) continue;
    // The first turn's end stays, since new chats with the same opening part there.
    if (points.size() > kLastTurns) points.erase(points.begin() + 1);
    points.push_back(position + 1);
  }
  if (const auto end = EndOfText(vocabulary, prompt, Trim(system_text))) points.push_back(*end);
  return points;
}

}  // namespace kvkeep
