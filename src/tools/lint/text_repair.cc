// In the best layout, each segment of a prompt is in at least as many requests as those after it.
// One that stands ahead of commoner text is displaced, and is moved behind that text.
#include <algorithm>
#include <bit>
#include <cctype>
#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <queue>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "server/text/utf8.h"
#include "tools/lint/body.h"
#include "tools/lint/repair.h"
#include "tools/lint/segments.h"

namespace kvkeep::lint {
namespace {

constexpr size_t kShortestTellingBytes = 16;   // Shorter segments are common by chance.
constexpr size_t kLeastStableBytes = 128;      // Less is not worth moving anything for.
constexpr size_t kLongestSeparatorBytes = 64;  // Between two documents, and moved with them.
constexpr size_t kLongestRemarkBytes = 256;
constexpr size_t kShortestIdChars = 6;

// Digits become 0, letters a, and all else stays.
std::string ShapeOf(std::string_view text) {
  std::string shape;
  for (const unsigned char byte : text) {
    const char other = std::isalpha(byte) != 0 ? 'a' : static_cast<char>(byte);
    shape += std::isdigit(byte) != 0 ? '0' : other;
  }
  return shape;
}

bool HasId(std::string_view shape) {
  for (size_t begin = 0; begin < shape.size();) {
    const size_t end = std::min(shape.find_first_not_of("0a", begin), shape.size());
    const std::string_view word = shape.substr(begin, end - begin);
    if (word.size() >= kShortestIdChars && word.find('0') != std::string_view::npos) return true;
    begin = end + 1;
  }
  return false;
}

struct Move {
  Segment segment;
  int64_t requests = 0;  // That have the segment.
  uint64_t site = 0;
  size_t anchor = 0;  // The last segment that is commoner.

  int32_t grade() const {
    return static_cast<int32_t>(std::bit_width(static_cast<uint64_t>(requests))) / 2;
  }
};

// One request's segments, and how many requests have each.
class SegmentFrequencies {
 public:
  SegmentFrequencies(const Segmented& request, std::vector<int64_t> counts)
      : sources_(request.sources), segments_(request.segments), counts_(std::move(counts)) {
    const auto is_reply = [&](const Segment& segment) {
      return sources_[segment.source].role == Source::Role::kAssistant;
    };
    opening_ = std::ranges::find_if(segments_, is_reply) - segments_.begin();
    WeighAnchors();
  }

  std::vector<Move> FindMoves() const {
    std::vector<Move> moves;
    std::vector<size_t> earlier;  // In this source, each commoner than all since.
    size_t landmark = 0;
    for (size_t i = 0; i < opening_; ++i) {
      const Segment& segment = segments_[i];
      if (i == 0 || segments_[i - 1].source != segment.source) {
        earlier.clear();
        landmark = CommonestOfSource(i);
      }
      if (IsDisplaced(i)) {
        // A site is known by the stable text just ahead of it, and by whose text it is in.
        const auto after = std::ranges::partition_point(
            earlier, [&](size_t each) { return counts_[each] >= stable_[i + 1]; });
        uint64_t site = sources_[segment.source].name;
        if (after != earlier.begin()) site = Chain(site, segments_[after[-1]].hash);
        if (counts_[landmark] >= stable_[i + 1]) site = Chain(site, segments_[landmark].hash);
        const auto past = std::ranges::partition_point(
            commonest_, [&](int64_t count) { return count > counts_[i]; });
        moves.push_back(
            {segment, counts_[i], site, static_cast<size_t>(past - commonest_.begin()) - 1});
        JoinOverSeparator(moves);
      } else if (moves.empty() || !IsNear(moves.back().segment, segment.source, segment.end)) {
        while (!earlier.empty() && counts_[earlier.back()] <= counts_[i]) earlier.pop_back();
        earlier.push_back(i);
      }
    }
    return moves;
  }

 private:
  static bool IsNear(const Segment& before, size_t source, size_t offset) {
    return before.source == source && offset - before.end <= kLongestSeparatorBytes;
  }

  static void JoinOverSeparator(std::vector<Move>& moves) {
    if (moves.size() < 2) return;
    Move& last = moves.back();
    Move& before = moves[moves.size() - 2];
    if (!IsNear(before.segment, last.segment.source, last.segment.begin)) return;
    before.segment.end = last.segment.begin;
  }

  // From the first reply on, a turn is only as common as the rarest before it: an old tool result
  // that other conversations have too cannot be brought forward.
  void WeighAnchors() {
    std::vector<int64_t> weights(segments_.size());
    int64_t rarest = INT64_MAX;
    for (size_t i = 0; i < segments_.size(); ++i) {
      if (i >= opening_ || sources_[segments_[i].source].role == Source::Role::kOther) {
        rarest = std::min(rarest, counts_[i]);
      }
      if (BytesOf(i) >= kShortestTellingBytes) weights[i] = i < opening_ ? counts_[i] : rarest;
    }
    commonest_.resize(segments_.size() + 1);
    stable_.resize(segments_.size() + 1);
    using Weighed = std::pair<int64_t, size_t>;
    std::priority_queue<Weighed, std::vector<Weighed>, std::greater<>> heaviest;
    size_t bytes = 0;
    for (size_t i = segments_.size(); i-- > 0;) {
      commonest_[i] = std::max(commonest_[i + 1], weights[i]);
      heaviest.emplace(weights[i], BytesOf(i));
      for (bytes += BytesOf(i); bytes - heaviest.top().second >= kLeastStableBytes;
           heaviest.pop()) {
        bytes -= heaviest.top().second;
      }
      if (bytes >= kLeastStableBytes) stable_[i] = heaviest.top().first;
    }
  }

  // Among the source's segments, which begin with `first`. Of equals, the last.
  size_t CommonestOfSource(size_t first) const {
    size_t best = first;
    for (size_t i = first; i < opening_ && segments_[i].source == segments_[first].source; ++i) {
      if (BytesOf(i) >= kShortestTellingBytes && counts_[i] >= counts_[best]) best = i;
    }
    return best;
  }

  size_t BytesOf(size_t index) const { return segments_[index].end - segments_[index].begin; }

  // A rare tool's description is where it belongs, unless it is rarer than the tool's schema.
  bool IsDisplaced(size_t index) const {
    const size_t source = segments_[index].source;
    if (sources_[source].text == nullptr || counts_[index] >= stable_[index + 1]) return false;
    if (sources_[source].role != Source::Role::kTool) return true;
    const auto schema = std::ranges::upper_bound(segments_, source, {}, &Segment::source);
    return counts_[index] < counts_[schema - segments_.begin()];
  }

  const std::vector<Source>& sources_;
  const std::vector<Segment>& segments_;
  const std::vector<int64_t> counts_;
  size_t opening_ = 0;  // The segments before the first reply. Only these are moved.
  // Both [segment], for the text from there on: the most requests that have any of it, and the most
  // that have kLeastStableBytes of it.
  std::vector<int64_t> commonest_;
  std::vector<int64_t> stable_;
};

// Applications that share some text may have different faults in what looks like one site.
void SetTimestampsApart(const Segmented& request, std::vector<Move>& moves) {
  std::map<std::pair<uint64_t, int32_t>, std::string> texts;
  for (const Move& move : moves) {
    const Segment& segment = move.segment;
    texts[{move.site, move.grade()}].append(*request.sources[segment.source].text, segment.begin,
                                            segment.end - segment.begin);
  }
  for (Move& move : moves) {
    const bool is_time = KindOfText(texts[{move.site, move.grade()}]) == Kind::kTimestamp;
    if (is_time) move.site = Chain(move.site, "time");
  }
}

// Cuts and insertions, by their offsets in texts that stay as they are until Finish.
class TextEdits {
 public:
  explicit TextEdits(const Segmented& request) : request_(request) {}

  // Just behind the anchor if that is the client's own text, or else at the start of the next such.
  std::optional<std::pair<size_t, size_t>> Destination(size_t anchor) const {
    const Segment& segment = request_.segments[anchor];
    for (size_t i = segment.source; i < request_.sources.size(); ++i) {
      const Source& source = request_.sources[i];
      const bool is_own = source.role == Source::Role::kOther ||
                          (source.role == Source::Role::kInstruction && i == segment.source);
      if (is_own && source.text != nullptr) return {{i, i == segment.source ? segment.end : 0}};
    }
    return std::nullopt;
  }

  void Add(const Segment& moved, std::string_view text, std::pair<size_t, size_t> destination) {
    edits_[moved.source][moved.begin].cut_bytes = text.size();
    edits_[destination.first][destination.second].inserted += text;
  }

  // Drops the messages that are left empty, lest their number vary.
  void Finish(Json& body) const {
    std::vector<size_t> emptied;
    for (const auto& [index, edits] : edits_) {
      const Source& source = request_.sources[index];
      std::string edited;
      size_t next = 0;
      for (const auto& [offset, edit] : edits) {
        if (offset > next) edited += source.text->substr(next, offset - next);
        if (!edit.inserted.empty()) edited += '\n' + edit.inserted + '\n';
        next = std::max(next, offset + edit.cut_bytes);
      }
      *source.text = edited + source.text->substr(next);
      if (source.text->empty() && source.field.ends_with(".content")) {
        emptied.push_back(source.message);
      }
    }
    for (; !emptied.empty(); emptied.pop_back()) body[TurnsKey(body)].erase(emptied.back());
  }

 private:
  struct Edit {
    std::string inserted;
    size_t cut_bytes = 0;
  };

  const Segmented& request_;
  std::map<size_t, std::map<size_t, Edit>> edits_;  // By source and offset.
};

class TextRepair final : public Repair {
 public:
  void Learn(const LoggedRequest& request) override {
    for (const Segment& segment : SplitIntoSegments(request.body, request.scope).segments) {
      Count& count = counts_[segment.hash];
      if (std::exchange(count.last_request, request.index) != request.index) ++count.requests;
    }
  }

  void Apply(const LoggedRequest& request, const ShouldRepair& should_repair) const override {
    const Segmented split = SplitIntoSegments(request.body, request.scope);
    std::vector<int64_t> counts;
    counts.reserve(split.segments.size());
    for (const Segment& segment : split.segments) {
      counts.push_back(counts_.at(segment.hash).requests);
    }
    TextEdits edits(split);
    Segment counted;  // The characters before its `begin` are `characters`.
    int64_t characters = 0;
    std::vector<Move> moves = SegmentFrequencies(split, std::move(counts)).FindMoves();
    SetTimestampsApart(split, moves);
    for (const Move& move : moves) {
      const Segment& segment = move.segment;
      const std::string_view whole = *split.sources[segment.source].text;
      if (segment.source != counted.source) counted.begin = characters = 0;
      characters += CountCharacters(whole.substr(counted.begin, segment.begin - counted.begin));
      counted = segment;
      const Occurrence occurrence{.site = move.site,
                                  .grade = move.grade(),
                                  .field = split.sources[segment.source].field,
                                  .character = characters,
                                  .text = whole.substr(segment.begin, segment.end - segment.begin)};
      const auto destination = edits.Destination(move.anchor);
      if (destination && should_repair(occurrence)) {
        edits.Add(segment, occurrence.text, *destination);
      }
    }
    edits.Finish(request.body);
  }

 private:
  struct Count {
    int64_t requests = 0;
    size_t last_request = SIZE_MAX;
  };

  std::unordered_map<uint64_t, Count> counts_;
};

}  // namespace

Kind KindOfText(std::string_view text) {
  if (text.size() > kLongestRemarkBytes) return Kind::kRetrievedText;
  const std::string shape = ShapeOf(text);
  for (const char* time : {"0:00", "0000-00-00", "0/0000", "0000/00/", "0.00.0000", "0, 0000"}) {
    if (shape.find(time) != std::string::npos) return Kind::kTimestamp;
  }
  return HasId(shape) ? Kind::kId : Kind::kVariableText;
}

std::unique_ptr<Repair> MakeTextRepair() { return std::make_unique<TextRepair>(); }

}  // namespace kvkeep::lint
