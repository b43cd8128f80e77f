#include "lib/store/remote/owner_eraser.h"

#include <optional>
#include <utility>
#include <vector>

#include "lib/store/remote/format.h"

namespace kvkeep::remote {

Status OwnerEraser::Erase(const std::set<OwnerTag>& owners, Deadline deadline) {
  Pass pass = TakePass(owners);
  const auto unlink_theirs = [&](std::span<const std::string> keys) {
    std::vector<Command> unlinks;
    for (const std::string& key : keys) {
      const std::optional<BlockName> name = ParseBlockKey(key);
      if (name && owners.contains(name->owner)) unlinks.push_back(KeyCommand("UNLINK", key));
    }
    pass.found_any = pass.found_any || !unlinks.empty();
    return RunBatch(servers_, unlinks, deadline, IsInteger);
  };
  // Resharding can carry a key from a node that is not yet scanned to one that is, so the job is
  // done only when a whole pass finds nothing.
  do {
    if (const Result<bool> done = pass.scan.Continue(servers_, deadline, unlink_theirs); !done) {
      const std::scoped_lock lock(mutex_);
      interrupted_.insert_or_assign(owners, std::move(pass));
      return Fail(done.error());
    }
  } while (std::exchange(pass.found_any, false));

  std::vector<Command> unlinks;
  unlinks.reserve(owners.size());
  for (const OwnerTag& owner : owners) unlinks.push_back(KeyCommand("UNLINK", QuotaKey(owner)));
  return RunBatch(servers_, unlinks, deadline, IsInteger);
}

OwnerEraser::Pass OwnerEraser::TakePass(const std::set<OwnerTag>& owners) {
  const std::scoped_lock lock(mutex_);
  if (auto saved = interrupted_.extract(owners)) return std::move(saved.mapped());
  return {KeyScan(owners.size() == 1 ? OwnerPrefix(*owners.begin()) : BlockPrefix(),
                  KeyScan::Pace::kToTheDeadline)};
}

}  // namespace kvkeep::remote
