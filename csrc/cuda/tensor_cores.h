// A warp's product of a 16 x 8 and an 8 x 8 matrix, with factors in TF32 and sums in float.
//
// With g = lane / 4 and t = lane % 4, a lane holds these elements:
//
//   a      (g, t)   (g + 8, t)    (g, t + 4)    (g + 8, t + 4)
//   b      (t, g)   (t + 4, g)
//   sums   (g, 2t)  (g, 2t + 1)   (g + 8, 2t)   (g + 8, 2t + 1)
#pragma once

#include "cuda/packs.h"

namespace uapml::UAPML_TARGET {

// On host threads the tests' block stands in for them.
#if defined(UAPML_AMPERE) || !defined(__CUDACC__)
constexpr bool kHasTf32 = true;
#else
constexpr bool kHasTf32 = false;
#endif

// The product itself would cut the low bits off, which biases a sum.
UAPML_KERNEL float to_tf32(float x) {
#ifdef UAPML_AMPERE
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bit_cast<float>(bits);
#else
  return x != x ? x : bit_cast<float>((bit_cast<std::uint32_t>(x) + 0x1000) & ~0x1fffu);
#endif
}

// Returns start + a b.
template <class Block>
UAPML_KERNEL Pack<float, 4> warp_product([[maybe_unused]] Block block, Pack<float, 4> a,
                                         Pack<float, 2> b, Pack<float, 4> start) {
  Pack<float, 4> sums = start;
#if defined(UAPML_AMPERE)
  const auto bits = [](float x) { return bit_cast<std::uint32_t>(x); };
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums.lanes[0]), "+f"(sums.lanes[1]), "+f"(sums.lanes[2]), "+f"(sums.lanes[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])));
#elif !defined(__CUDACC__)
  block.add_product(a.lanes, b.lanes, sums.lanes);
#endif
  return sums;
}

}  // namespace uapml::UAPML_TARGET
