#include "lib/attention/sharing.h"

#include <algorithm>

namespace kvkeep::kernels {

void GroupSharers(std::span<PagedSequence> sequences, int32_t block_tokens) {
  const auto decoding = std::span(
      sequences.begin(), std::ranges::partition(sequences, [](const PagedSequence& sequence) {
                           return sequence.tokens == 1;
                         }).begin());
  std::ranges::sort(decoding, [](const PagedSequence& a, const PagedSequence& b) {
    return std::ranges::lexicographical_compare(a.pages, b.pages);
  });
  for (size_t i = 1; i < decoding.size(); ++i) {
    const PagedSequence& previous = decoding[i - 1];
    PagedSequence& sequence = decoding[i];
    const int64_t pages =
        std::ranges::mismatch(sequence.pages, previous.pages).in1 - sequence.pages.begin();
    sequence.shared_tokens = static_cast<int32_t>(std::min<int64_t>(
        {pages * block_tokens, sequence.first_position, previous.first_position}));
  }
}

}  // namespace kvkeep::kernels
