// A doubly linked list of dense ids. Its links lie in a vector that several lists may share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvkeep {

inline constexpr uint32_t kNoId = UINT32_MAX;

// The element at `index`, which is made if the vector is too short.
template <typename T>
T& GrowTo(std::vector<T>& values, size_t index) {
  if (index >= values.size()) values.resize(index + 1);
  return values[index];
}

class IdList {
 public:
  struct Link {
    uint32_t previous = kNoId;
    uint32_t next = kNoId;
  };

  bool empty() const { return front_ == kNoId; }
  uint32_t front() const { return front_; }
  uint32_t back() const { return back_; }

  void PushBack(std::vector<Link>& links, uint32_t id) {
    GrowTo(links, id) = {.previous = back_};
    (empty() ? front_ : links[back_].next) = id;
    back_ = id;
  }

  void Remove(std::vector<Link>& links, uint32_t id) {
    const auto [previous, next] = links[id];
    (previous == kNoId ? front_ : links[previous].next) = next;
    (next == kNoId ? back_ : links[next].previous) = previous;
  }

 private:
  uint32_t front_ = kNoId;
  uint32_t back_ = kNoId;
};

}  // namespace kvkeep
