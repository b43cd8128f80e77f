#include "server/publisher/event_encoding.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "lib/base/instant.h"
#include "lib/json/json.h"

namespace kvkeep {
namespace {

// vllm-router refuses more than 4,096 events, or 16 MiB.
constexpr size_t kMaxPayloadEvents = 1024;
constexpr size_t kMaxPayloadNumbers = size_t{1} << 16;

// The pool is where requests run, which is what routers mean by the GPU.
constexpr std::array kMediumNames = {"GPU", "CPU", "STORAGE"};

template <typename T>
Json ArrayOf(std::span<const T> numbers) {
  return Json::array_t(numbers.begin(), numbers.end());
}

// Of `count` blocks from `first` on.
Json EncodePart(const KvEvent& event, size_t first, size_t count) {
  const bool stores = event.kind == KvEvent::Kind::kStored;
  Json part = {{"type", stores ? "BlockStored" : "BlockRemoved"}};
  part["block_hashes"] = ArrayOf(std::span(event.block_hashes).subspan(first, count));
  part["medium"] = kMediumNames[static_cast<size_t>(event.medium)];
  if (!stores) return part;
  const size_t block_tokens = event.tokens.size() / event.block_hashes.size();
  part["parent_block_hash"] =
      first > 0 ? Json(event.block_hashes[first - 1]) : OrNull(event.parent_hash);
  part["block_size"] = block_tokens;
  part["lora_id"] = nullptr;
  part["lora_name"] = nullptr;
  part["token_ids"] =
      ArrayOf(std::span(event.tokens).subspan(first * block_tokens, count * block_tokens));
  return part;
}

}  // namespace

std::vector<std::string> EncodeKvEvents(std::span<const KvEvent> events, bool clears) {
  std::vector<std::string> payloads;
  Json parts = Json::array();
  size_t numbers = 0;
  const auto end_payload = [&] {
    const Seconds now = std::chrono::system_clock::now().time_since_epoch();
    Json::to_msgpack(Json::array({now.count(), std::exchange(parts, Json::array()), 0}),
                     payloads.emplace_back());
    numbers = 0;
  };
  if (clears) parts.push_back({{"type", "AllBlocksCleared"}});
  for (const KvEvent& event : events) {
    const size_t blocks = event.block_hashes.size();
    const size_t block_numbers = 1 + event.tokens.size() / blocks;
    for (size_t first = 0; first < blocks;) {
      if (parts.size() == kMaxPayloadEvents || numbers + block_numbers > kMaxPayloadNumbers) {
        end_payload();
      }
      const size_t count = std::min(blocks - first, (kMaxPayloadNumbers - numbers) / block_numbers);
      parts.push_back(EncodePart(event, first, count));
      numbers += count * block_numbers;
      first += count;
    }
  }
  if (!parts.empty()) end_payload();
  return payloads;
}

}  // namespace kvkeep
