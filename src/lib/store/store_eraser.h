// Carries erasures through in one store. The tag of a replaced secret goes through these stages,
// and is in the ledger until it leaves the last:
//
//   retired -> queued -> deleting -> deleted -> persisting
//
// `deleting` and `persisting` take no newcomers until they are done, so that a stream of erasures
// holds up none of them for ever. The first five methods are for any thread, and the rest for the
// store's writer, which calls them in order in each pass of upkeep.
#pragma once

#include <cstdint>
#include <mutex>
#include <set>
#include <string>

#include "kvkeep/result.h"
#include "lib/store/block_store.h"
#include "lib/store/erasure_ledger.h"
#include "lib/store/keyring.h"

namespace kvkeep {

class StoreEraser {
 public:
  // Borrows all three, and takes up what `ledger`, which may be null, has left for `location`.
  StoreEraser(BlockStore& store, Keyring& keyring, ErasureLedger* ledger, std::string location);

  // The keyring has replaced this secret, and the store may not have heard yet.
  void AddRetired(const OwnerTag& tag);
  // A sync is replacing this secret in the store.
  void AddDisplaced(const OwnerTag& tag);
  // For a local store, all of which is ours: whatever cache key its blocks are under.
  void AddEveryOwner();
  // Erases the tenants that the store has and the keyring does not know. Fails only to record it.
  Status AddUnknownTenants();

  // 0 when the store has finished every erasure.
  int64_t pending() const;

  // Comes before the sync of secrets, and has the keyring replace those of unknown tenants.
  Status BeginPass(Deadline deadline);
  // Brings the ledger up to date. It may be called at any point.
  Status Record();
  Status Delete(Deadline deadline);
  // Only if the sync and Delete succeeded. Returns the latest pass whose erasures are complete.
  Result<int64_t> Persist(int64_t pass, Deadline deadline);

 private:
  Status AddOwnersWithoutSecret(Deadline deadline);
  std::set<OwnerTag> Unfinished() const;

  BlockStore& store_;
  Keyring& keyring_;
  ErasureLedger* const ledger_;
  const std::string location_;

  mutable std::mutex mutex_;  // Held to change the next six, and by other threads to read them.
  std::set<OwnerTag> retired_;
  std::set<OwnerTag> queued_;
  std::set<OwnerTag> deleting_;
  std::set<OwnerTag> deleted_;
  std::set<OwnerTag> persisting_;
  int listings_left_ = 0;  // Of the store's secrets, until no tenant is unknown.

  std::mutex marker_mutex_;  // Keeps the ledger's mark of an erasure of all in step with that.
  bool marked_ = false;
  std::set<OwnerTag> recorded_;
  int64_t persisting_pass_ = 0;
  int64_t complete_pass_ = 0;
};

}  // namespace kvkeep
