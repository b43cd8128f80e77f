#include "lib/host/owners.h"

#include <fmt/format.h>
#include <sodium/utils.h>

#include <algorithm>
#include <array>
#include <utility>

namespace kvkeep {
namespace {

// A token is these bytes in hexadecimal. The version is in the key of its signature.
struct TokenFields {
  Digest name{};
  int64_t epoch = 0;
  int64_t quota_bytes = 0;
  std::array<uint8_t, 16> signature{};
};
static_assert(sizeof(TokenFields) == 64);

std::array<uint8_t, 16> SignatureOf(const Digest& key, const TokenFields& token) {
  Hasher hasher;
  hasher.Add("key", key).Add("name", token.name).Add("epoch", token.epoch);
  std::array<uint8_t, 16> signature{};
  std::copy_n(hasher.Add("quota", token.quota_bytes).Finish().begin(), signature.size(),
              signature.begin());
  return signature;
}

std::optional<TokenFields> OpenToken(const Digest& key, std::string_view text) {
  TokenFields token;
  const bool genuine = text.size() == 2 * sizeof token &&
                       sodium_hex2bin(reinterpret_cast<uint8_t*>(&token), sizeof token, text.data(),
                                      text.size(), nullptr, nullptr, nullptr) == 0 &&
                       sodium_memcmp(token.signature.data(), SignatureOf(key, token).data(),
                                     token.signature.size()) == 0;
  return genuine ? std::optional(token) : std::nullopt;
}

// A first secret's generation is negative, and may yet give way to an older first secret.
int64_t EpochOf(const TenantSecret& secret) { return std::max<int64_t>(secret.generation, 0); }

int64_t LowerQuota(int64_t one, int64_t other) {
  return one > 0 && other > 0 ? std::min(one, other) : std::max<int64_t>({one, other, 0});
}

}  // namespace

Owners::Owners(const TierContext& context, const Digest& cache_key, StoreTier* shared)
    : context_(context),
      keyring_(context.keyring),
      token_key_(Hasher().Add("cache_key", cache_key).Add("purpose", "tokens 1").Finish()),
      constants_tag_(StoredConstants::TagOf(cache_key)),
      shared_(shared) {}

Result<std::optional<OwnerGrant>> Owners::Authorize(Credential credential, Deadline deadline) {
  const std::optional<TokenFields> token =
      credential.is_token ? OpenToken(token_key_, credential.text)
                          : TokenFields{.name = keyring_.NameOf(credential.text)};
  if (!token) return std::nullopt;
  if (Status known = Confirm({&token->name, 1}, deadline); !known) return Fail(known.error());
  const int64_t quota_bytes = LowerQuota(token->quota_bytes, keyring_.QuotaOf(token->name));
  const TenantSecret secret = HandOut(token->name, token->quota_bytes);
  if (credential.is_token && token->epoch != EpochOf(secret)) return std::nullopt;
  return OwnerGrant{secret.value, quota_bytes, EpochOf(secret)};
}

Result<OwnerToken> Owners::IssueToken(std::string_view owner, int64_t quota_bytes,
                                      Deadline deadline) {
  TokenFields token{.name = keyring_.NameOf(owner), .quota_bytes = quota_bytes};
  return Confirm({&token.name, 1}, deadline).map([&] {
    token.epoch = EpochOf(HandOut(token.name, std::nullopt));
    token.signature = SignatureOf(token_key_, token);
    return OwnerToken{ToHex({reinterpret_cast<const uint8_t*>(&token), sizeof token}), token.epoch};
  });
}

Result<std::vector<std::string>> Owners::GetSecrets(std::span<const Digest> names,
                                                    Deadline deadline) {
  if (Status known = Confirm(names, deadline); !known) return Fail(known.error());
  std::vector<std::string> records(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    if (!keyring_.Knows(names[i])) continue;  // The engine's own will do.
    HandOut(names[i], std::nullopt);
    records[i] = keyring_.RecordOf(names[i]);
  }
  return records;
}

std::map<Digest, std::string> Owners::ListSecrets() const {
  std::map<Digest, std::string> records;
  for (const auto& [name, generation] : keyring_.Generations()) {
    records[name] = keyring_.RecordOf(name);
  }
  return records;
}

// A record is sealed afresh each time, so it is the secrets in them that are compared.
Result<bool> Owners::SwapSecret(const Digest& name, std::string_view expected,
                                std::string_view desired) {
  const std::scoped_lock lock(swap_mutex_);
  if (keyring_.Knows(name) &&
      keyring_.Open(name, expected) != keyring_.CurrentWithSecret(name).second) {
    return false;
  }
  if (!keyring_.Learn(name, desired)) {
    return Fail(ErrorCode::kInvalidArgument, "the secret is not under this store's cache key");
  }
  return HandOut(name, std::nullopt) == keyring_.Open(name, desired);
}

std::optional<Owners::Current> Owners::Find(const OwnerTag& tag, int64_t quota_bytes) {
  if (tag == constants_tag_) return Current();
  const std::scoped_lock lock(mutex_);
  const auto found = current_.find(tag);
  if (found == current_.end() || found->second.owner->retired()) return std::nullopt;
  Current& current = found->second;
  if (quota_bytes > 0) current.quota_bytes = quota_bytes;
  return Current{current.owner,
                 LowerQuota(current.quota_bytes, current.owner->cache_owner().quota_bytes)};
}

void Owners::Forget(const OwnerTag& tag) {
  const std::scoped_lock lock(mutex_);
  current_.erase(tag);
}

// Another host may have erased them.
Status Owners::Confirm(std::span<const Digest> names, Deadline deadline) {
  if (shared_ == nullptr) return {};
  const Instant start = context_.now();
  shared_->reader.RecheckSecrets(names, deadline);
  const auto lapsed = [&](const Digest& name) { return !!keyring_.UnconfirmedPeriod(name, start); };
  if (std::ranges::none_of(names, lapsed)) return {};
  return Fail(ErrorCode::kUnavailable,
              fmt::format("the {} cache cannot say whether the owner has been erased",
                          shared_->link.name()));
}

TenantSecret Owners::HandOut(const Digest& name, std::optional<int64_t> quota_bytes) {
  const auto [owner, secret] = keyring_.CurrentWithSecret(name);
  const std::scoped_lock lock(mutex_);
  Current& current = current_[owner->tag()];
  if (!current.owner) current.owner = owner;
  current.quota_bytes = quota_bytes.value_or(current.quota_bytes);
  return secret;
}

}  // namespace kvkeep
