// The runs that have blocks to evict in one tier. Ranks change with age, and to renew them all
// would take too long. So each search ranks the lowest of the last, those that have changed, and of
// the next few dozen in turn, those whose rank may have fallen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "lib/base/id_list.h"
#include "lib/policy/runs.h"

namespace kvkeep {

class RunQueue {
 public:
  struct Ranked {
    float rank = 0;
    uint32_t run = 0;
  };

  bool empty() const { return members_.empty(); }

  void Insert(uint32_t run);
  void Remove(uint32_t run);
  // The rank of a run that is in the queue may have fallen.
  void Nominate(uint32_t run);

  // The lowest that it finds, lowest first. Not empty unless the queue is. With `is_by_age`, older
  // runs rank lower, whatever they did before.
  const std::vector<Ranked>& Search(const Runs& runs, bool is_by_age,
                                    const std::function<float(uint32_t run)>& rank_of);

 private:
  struct Member {
    int64_t ranked_at = 0;
    float rank = 0;
    float fall_rate = 0;  // The inverse of its slack then.
    uint32_t run = 0;
    bool is_listed = false;
  };

  void List(Member& member);
  void ListFromNext(size_t count, int64_t now, bool is_by_age);

  std::vector<Member> members_;
  std::vector<uint32_t> index_of_;  // [run] In members_.
  std::vector<Ranked> shortlist_;
  size_t hand_ = 0;
};

}  // namespace kvkeep
