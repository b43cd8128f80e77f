// All that a Valkey server sends: replies, slot maps, redirects, INFO, keys and blocks' values. And
// its URL. Only the parsers run, so nothing connects to the addresses in them.
#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "fuzz/fuzz.h"
#include "lib/store/owner.h"
#include "lib/store/remote/format.h"
#include "lib/store/remote/persistence.h"

namespace kvkeep::remote {
namespace {

const Endpoint kSender{"sender"};

std::string Show(const Reply& reply) {
  std::string shown =
      fmt::format("{} {} {}:", fmt::underlying(reply.kind), reply.integer, reply.text.size());
  shown += reply.text;
  for (const Reply& element : reply.elements) shown += Show(element);
  return shown + ';';
}

// A failure is the last.
std::vector<std::string> ShowAll(const std::vector<std::string_view>& pieces) {
  ReplyParser parser;
  std::vector<std::string> shown;
  for (const std::string_view piece : pieces) {
    if (parser.Feed(piece, [&](const Reply& reply) { shown.push_back(Show(reply)); })) continue;
    shown.emplace_back("failure");
    break;
  }
  return shown;
}

void CheckEndpoint(const Endpoint& node) {
  KVKEEP_CHECK(MakeEndpoint(node.host, node.port) == node);
}

void CheckValue(std::string_view value) {
  if (const std::optional<StoredBlock> block = DecodeBlock({}, value)) {
    KVKEEP_CHECK(EncodeHeader(*block) == value.substr(0, value.size() - block->payload.size()));
    const std::chrono::milliseconds left = TimeLeft(block->used_at, std::chrono::hours(1));
    KVKEEP_CHECK(left.count() >= 0 && left <= std::chrono::hours(1));
  }
  if (const auto name = ParseBlockKey(value)) KVKEEP_CHECK(BlockKey(*name) == value);
  if (const auto name = ParseSecretKey(value)) KVKEEP_CHECK(SecretKey(*name) == value);
  for (const Endpoint& replica : NodeInfo(kSender, value).Replicas()) CheckEndpoint(replica);
}

void CheckReply(const Reply& reply) {
  const std::string error = ErrorFromReply(reply).message;
  KVKEEP_CHECK(std::ranges::all_of(error, [](char c) { return c >= ' ' && c <= '~'; }));
  if (!reply.text.empty()) CheckValue(reply.text);
  if (const std::optional<Redirect> redirect = ParseRedirect(reply, kSender)) {
    KVKEEP_CHECK(redirect->slot >= 0 && redirect->slot < kNumSlots);
    CheckEndpoint(redirect->node);
  }
}

// What was written comes back from the wire, and with any bit changed it is a miss. The input is
// the payload, and its bytes above 127 are also the damage.
void CheckSealedBlock(std::string_view input) {
  if (input.empty()) return;  // No block is.
  static const Owner owner({}, {}, {});
  const std::span page = std::as_bytes(std::span(input));
  std::vector<std::byte> buffer(page.size());
  const StoredBlock sealed = owner.SealBlock({}, WallTime(), page, buffer);
  const Command set = SetIfAbsent("key", EncodeHeader(sealed), sealed.payload, 1);
  std::string value;
  const auto take_value = [&](const Reply& words) { value = words.elements.at(2).text; };
  KVKEEP_CHECK(ReplyParser().Feed(set.head + std::string(set.payload) + set.tail, take_value));

  const std::string written = value;
  for (size_t i = 0; i < input.size(); ++i) {
    const auto byte = static_cast<uint8_t>(input[i]);
    if (byte > 127) value[i + byte % kHeaderBytes] ^= static_cast<char>(1 << byte % 8);
  }
  const std::optional<StoredBlock> block = DecodeBlock(sealed.name, value);
  std::vector<std::byte> opened(page.size());
  const bool hit = block && owner.OpenBlock({}, *block, opened);
  KVKEEP_CHECK(hit == (value == written));
  KVKEEP_CHECK(!hit || std::ranges::equal(opened, page));
}

void CheckUrl(std::string_view text) {
  Result<Url> url = ParseUrl(text);
  if (!url) return;
  CheckEndpoint(url->endpoint);
  if (url->endpoint.host.find('%') != std::string::npos) return;  // A zone is shown unescaped.
  url->user.clear();
  const Url again = ParseUrl(Describe(*url)).value();
  KVKEEP_CHECK(again.endpoint == url->endpoint && again.database == url->database);
  KVKEEP_CHECK(again.password.empty());
}

}  // namespace
}  // namespace kvkeep::remote

void kvkeep::Fuzz(std::string_view input) {
  KVKEEP_CHECK(remote::ShowAll({input}) == remote::ShowAll(Pieces(input)));
  bool is_first = true;
  std::ignore = remote::ReplyParser().Feed(input, [&](const remote::Reply& reply) {
    remote::CheckReply(reply);
    // A map has 16,384 slots, which is too slow to fill for every reply.
    if (!std::exchange(is_first, false) || reply.elements.empty()) return;
    remote::SlotMap slots(remote::kSender);
    KVKEEP_CHECK(slots.Learn(reply, remote::kSender) == slots.is_cluster());
    remote::CheckEndpoint(slots.NodeOf(input));
  });
  remote::CheckValue(input);
  remote::CheckSealedBlock(input);
  remote::CheckUrl(input);
}
