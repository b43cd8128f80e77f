#include "tools/client/sse_parser.h"

#include <algorithm>
#include <utility>

#include "lib/base/strings.h"

namespace kvkeep {

Result<std::vector<SseEvent>> SseParser::Feed(std::string_view bytes) {
  std::vector<SseEvent> events;
  for (const char byte : bytes) {
    if (line_.size() + event_.data.size() > kMaxEventBytes) {
      return Fail(ErrorCode::kInvalidArgument, "an event is larger than 1 MiB");
    }
    const bool completes_crlf = follows_carriage_return_ && byte == '\n';
    follows_carriage_return_ = byte == '\r';
    if (completes_crlf) continue;
    if (byte == '\r' || byte == '\n') {
      EndLine(events);
      line_.clear();
    } else {
      line_ += byte;
    }
  }
  return events;
}

void SseParser::EndLine(std::vector<SseEvent>& events) {
  std::string_view line = line_;
  if (std::exchange(is_first_line_, false)) line = WithoutByteOrderMark(line);
  if (line.empty()) {
    SseEvent event = std::exchange(event_, {});
    if (event.data.empty()) return;
    event.data.pop_back();
    events.push_back(std::move(event));
    return;
  }
  const std::string_view field = line.substr(0, line.find(':'));
  std::string_view value = line.substr(std::min(field.size() + 1, line.size()));
  if (value.starts_with(' ')) value.remove_prefix(1);
  if (field == "event") event_.type = value;
  // `error` is no standard field, but older llama-servers report failures in it.
  if (field == "error") event_.type = field;
  if (field == "data" || field == "error") event_.data.append(value).push_back('\n');
}

}  // namespace kvkeep
