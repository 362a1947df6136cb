// Moves the active lanes of a vector side by side.
#pragma once

#include "latebind/simd/memory.h"

namespace lb {

LB_INLINE i64 count_lanes(Mask lanes) { return __builtin_popcount(to_bits(lanes)); }

#if LB_AVX2
namespace detail {
// For each mask, the numbers of its active lanes, four bits each.
struct ActiveLanes {
  uint32_t of[1 << kLanes] = {};
  constexpr ActiveLanes() {
    for (int bits = 1; bits < 1 << kLanes; ++bits) of[bits] = of[bits & (bits - 1)] << 4 | __builtin_ctz(bits);
  }
};
inline constexpr ActiveLanes kActiveLanes;
}  // namespace detail
#endif

// Stores the active lanes in order, from `p` on. It may overwrite a whole vector there.
LB_INLINE void store_compressed(f32* p, Vec<f32> x, Mask lanes) {
  const uint32_t bits = to_bits(lanes);
#if LB_AVX512
  native::store(p, __builtin_ia32_compresssf512_mask(x.parts[0], x.parts[0], bits));
#elif LB_AVX2
  const native::Register<i32> shifts = native::ramp<i32>(native::UpTo<kLanes>{}) * 4;
  const native::Register<i32> order = native::broadcast(i32(detail::kActiveLanes.of[bits])) >> shifts;
  native::store(p, __builtin_ia32_permvarsf256(x.parts[0], order));
#else
  for (int lane = 0; lane < kLanes; ++lane) *p = x[lane], p += bits >> lane & 1;
#endif
}

}  // namespace lb
