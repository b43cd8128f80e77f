#include "lib/store/remote/quota_index.h"

#include <fmt/format.h>

#include <iterator>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "lib/store/remote/format.h"

namespace kvkeep::remote {
namespace {

// The index is a sorted set. A block is two members: its id, whose score is its rank from 1 up, and
// `size:ID`, with minus its bytes. `total` has minus their sum. Each script may be run twice.
//
// ARGV: the quota; "ID:RANK " of victims that have been deleted; "ID:BYTES " to add, the latest
// last; whether they become the latest; the expiry. Returns "ID:RANK" of up to 256 new victims. A
// victim whose rank has changed since may have been written again, and so stays.
constexpr std::string_view kAdmitScript = R"(
local key = KEYS[1]
local function score(member) return tonumber(redis.call('ZSCORE', key, member)) or 0 end
local probe = redis.pcall('ZSCORE', key, 'total')
if type(probe) == 'table' and probe.err:find('WRONGTYPE') then redis.call('DEL', key) end
local top = math.max(tonumber(redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2]) or 1, 1)
local total = -score('total')
for id, rank in ARGV[2]:gmatch('(%x+):(%d+)') do
  if score(id) == tonumber(rank) then
    local size = -score('size:' .. id)
    redis.call('ZREM', key, id, 'size:' .. id)
    total = total - size
    redis.call('ZADD', key, 0 - total, 'total')
  end
end
for id, size in ARGV[3]:gmatch('(%x+):(%d+)') do
  if score(id) == 0 then
    total = total + size
    redis.call('ZADD', key, 1, id, -size, 'size:' .. id, -total, 'total')
  end
  if ARGV[4] == '1' then
    top = top + 1
    redis.call('ZADD', key, top, id)
  end
end
if ARGV[3] ~= '' then redis.call('PEXPIRE', key, ARGV[5]) end
local victims, excess = {}, total - ARGV[1]
if excess <= 0 then return victims end
for _, id in ipairs(redis.call('ZRANGE', key, 1, '+inf', 'BYSCORE', 'LIMIT', 0, 256)) do
  victims[#victims + 1] = string.format('%s:%d', id, score(id))
  excess = excess + score('size:' .. id)
  if excess <= 0 then break end
end
return victims)";

// ARGV[1] is "ID " of each block, the latest last.
constexpr std::string_view kTouchScript = R"(
local top = tonumber(redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2]) or 0
if top < 1 then return 0 end
for id in ARGV[1]:gmatch('%x+') do
  top = top + 1
  redis.call('ZADD', KEYS[1], 'XX', top, id)
end
return 1)";

}  // namespace

Status QuotaIndex::Admit(const OwnerTag& owner, int64_t quota_bytes, std::span<const Entry> entries,
                         Recency recency, Deadline deadline) {
  {
    const std::scoped_lock lock(mutex_);
    owners_.insert(owner);
  }
  const std::string key = QuotaKey(owner);
  std::string added;
  for (const Entry& entry : std::views::reverse(entries)) {
    fmt::format_to(std::back_inserter(added), "{}:{} ", ToHex(entry.id), entry.bytes);
  }
  // In a cluster a script can touch only its own key. So it names victims, we delete them, and its
  // next run takes them off the index.
  std::string deleted;
  do {
    const Command admit =
        ScriptCommand(kAdmitScript, key, std::to_string(quota_bytes), deleted, added,
                      recency == Recency::kLatest ? "1" : "0", std::to_string(expiry_.count()));
    added.clear();
    deleted.clear();
    std::vector<Command> unlinks;
    Status status = RunOne(servers_, admit, deadline, [&](size_t, const Reply& victims) {
      for (const Reply& victim : victims.elements) {
        const std::string_view id = victim.text.substr(0, victim.text.find(':'));
        unlinks.push_back(KeyCommand("UNLINK", OwnerPrefix(owner).append(id)));
        deleted.append(victim.text) += ' ';
      }
      return victims.kind == Reply::Kind::kArray;
    });
    if (!status) return status;
    status = RunBatch(servers_, unlinks, deadline, [&](size_t i, const Reply& reply) {
      evicted_blocks_ += reply.integer;
      return IsInteger(i, reply);
    });
    if (!status) return status;
  } while (!deleted.empty());
  return {};
}

std::optional<Command> QuotaIndex::Touch(std::span<const BlockName> names) const {
  if (const std::scoped_lock lock(mutex_); names.empty() || !owners_.contains(names[0].owner)) {
    return std::nullopt;
  }
  std::string ids;
  for (const BlockName& name : std::views::reverse(names)) ids.append(ToHex(name.id)) += ' ';
  return ScriptCommand(kTouchScript, QuotaKey(names[0].owner), ids);
}

void QuotaIndex::Forget(const std::set<OwnerTag>& owners) {
  const std::scoped_lock lock(mutex_);
  for (const OwnerTag& owner : owners) owners_.erase(owner);
}

}  // namespace kvkeep::remote
