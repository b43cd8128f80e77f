#include "lib/events/token_record.h"

#include <array>
#include <cstring>

#include "kvkeep/layout.h"

namespace kvkeep {
namespace {

// A page is this version in 4 bytes, then each run's head and tokens, then zeros. Little-endian.
constexpr uint32_t kTokenRecordVersion = 1;

struct RunHead {
  Digest parent_key;
  int32_t parent_depth;
  uint32_t tokens;
};

using RecordPage = std::array<std::byte, kBlockAlignmentBytes>;

struct SealedRecord {
  alignas(kBlockAlignmentBytes) RecordPage payload;
  StoredBlock block;
};

constexpr size_t kMarkOffset = sizeof(Digest) - sizeof(uint64_t);

}  // namespace

uint64_t TokenRecord::MarkOf(const Owner& owner, const Digest& model_key) {
  return MarkIn(owner.NameOf(Hasher().Add("token records", model_key).Finish()));
}

uint64_t TokenRecord::MarkIn(const BlockName& name) {
  uint64_t mark = 0;
  std::memcpy(&mark, name.id.data() + kMarkOffset, sizeof mark);
  return mark;
}

std::vector<TokenRun> TokenRecord::Open(const Owner& owner, const StoredBlock& block,
                                        int32_t block_tokens) {
  RecordPage page;
  if (!owner.OpenBlock(block.name.id, block, page)) return {};
  std::span<const std::byte> rest = page;
  const auto take = [&](void* to, size_t bytes) {
    std::memcpy(to, rest.data(), bytes);
    rest = rest.subspan(bytes);
  };
  uint32_t version = 0;
  take(&version, sizeof version);
  std::vector<TokenRun> runs;
  while (version == kTokenRecordVersion && rest.size() >= sizeof(RunHead)) {
    RunHead head{};
    take(&head, sizeof head);
    if (head.tokens == 0 || head.tokens % block_tokens != 0 ||
        head.tokens > rest.size() / sizeof(Token)) {
      break;
    }
    runs.push_back({head.parent_key, head.parent_depth, std::vector<Token>(head.tokens)});
    take(runs.back().tokens.data(), head.tokens * sizeof(Token));
  }
  return runs;
}

bool TokenRecord::Add(const Digest& parent_key, int32_t parent_depth, const Digest& key,
                      std::span<const Token> tokens) {
  const bool continues = !runs_.empty() && parent_key == last_key_;
  const size_t bytes = bytes_ + tokens.size_bytes() + (continues ? 0 : sizeof(RunHead));
  if (sizeof kTokenRecordVersion + bytes > sizeof(RecordPage)) return false;
  if (!continues) runs_.push_back({parent_key, parent_depth});
  runs_.back().tokens.insert(runs_.back().tokens.end(), tokens.begin(), tokens.end());
  last_key_ = key;
  bytes_ = bytes;
  return true;
}

std::shared_ptr<const StoredBlock> TokenRecord::Seal(const Owner& owner, const Digest& model_key,
                                                     WallTime used_at) const {
  RecordPage page{};
  std::byte* end = page.data();
  const auto put = [&](const void* from, size_t bytes) {
    std::memcpy(end, from, bytes);
    end += bytes;
  };
  put(&kTokenRecordVersion, sizeof kTokenRecordVersion);
  for (const TokenRun& run : runs_) {
    const RunHead head{run.parent_key, run.parent_depth, static_cast<uint32_t>(run.tokens.size())};
    put(&head, sizeof head);
    put(run.tokens.data(), run.tokens.size() * sizeof(Token));
  }

  Digest id = RandomSecret();
  const uint64_t mark = MarkOf(owner, model_key);
  std::memcpy(id.data() + kMarkOffset, &mark, sizeof mark);
  const auto sealed = std::make_shared<SealedRecord>();
  sealed->block = owner.SealBlock(id, used_at, page, sealed->payload);
  sealed->block.name.id = id;  // A name that is derived could not be told from a block's.
  return {sealed, &sealed->block};
}

}  // namespace kvkeep
