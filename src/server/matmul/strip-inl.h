// What the kernels that multiply a strip of weights with a tile of tokens share. Compiled once for
// each instruction set.
//
// A format's kernel takes `kPanels` panels and up to `kTokens` tokens at a time. It has an `Input`
// (32 columns of one token), `Encode` to make a token's, `kTokens` apart, and `Multiply`, which
// fills sums[token][panel][16] from inputs[block of 32 columns][kTokens]. Its constructor may
// prepare the strip in `workspace`, which has 16 bits for each of its weights.
//
// Up to `kFarTokens` tokens, which wait for memory, go to `MultiplyFar` instead. That fills
// sums[token][panel][16] from panels that lie far apart: two, or four for one token.
#if defined(KVKEEP_KERNELS_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef KVKEEP_KERNELS_STRIP_INL_H
#undef KVKEEP_KERNELS_STRIP_INL_H
#else
#define KVKEEP_KERNELS_STRIP_INL_H
#endif

#include <algorithm>

#include "lib/attention/tile-inl.h"
#include "server/matmul/panel.h"

HWY_BEFORE_NAMESPACE();
namespace kvkeep::kernels::HWY_NAMESPACE {

static_assert(kPanelRows == kTileWidth);

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL
inline constexpr bool kHasVnni = true;
#else
inline constexpr bool kHasVnni = false;
#endif

using Ints = hn::Vec<IntTag>;

inline constexpr int64_t kPrefetchBytes = 2048;

// Where one vector spans a panel, a tile of one panel would load an input for every multiply, and
// loads would limit it. So integer tiles are two panels wide there, and half as tall.
inline constexpr int kStripPanels = kVectors == 1 ? kMaxStripPanels : 1;
inline constexpr int kStripVectors = kStripPanels * kVectors;
inline constexpr int kStripTokens = kTileRows / kStripPanels;
inline constexpr int64_t kStripRows = kStripPanels * kPanelRows;

// Neighbouring panels.
class Strip {
 public:
  Strip(const std::byte* first, int64_t panel_bytes, int64_t panels)
      : first_(first), panel_bytes_(panel_bytes), panels_(panels) {}

  // A matrix's last strip may be short. Its last panel then stands for those that it lacks.
  template <typename T>
  const T* Panel(int64_t index) const {
    return reinterpret_cast<const T*>(first_ + std::min(index, panels_ - 1) * panel_bytes_);
  }

  int64_t bytes() const { return panels_ * panel_bytes_; }

 private:
  const std::byte* first_;
  int64_t panel_bytes_;
  int64_t panels_;
};

// Each call fetches the next `pace` bytes.
class Prefetcher {
 public:
  Prefetcher(const std::byte* first, int64_t pace) : next_(first), pace_(pace) {}

  HWY_INLINE void operator()() {
    int64_t i = 0;
    HWY_UNROLL(1)
    do {
      hwy::Prefetch(next_ + i);
    } while ((i += 64) < pace_);
    next_ += pace_;
  }

  const std::byte* next() const { return next_; }

 private:
  const std::byte* next_;
  int64_t pace_;
};

}  // namespace kvkeep::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
