// The processor's widest vectors, through the vector extension of GCC and Clang.
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// Tests define PRETEND_WIDE_VECTORS to run the layout for AVX-512 on any processor.
// PANEL_VECTORS is the width of a block of products: six rows of it must fit in the registers.
#if defined(__AVX512F__) || defined(PRETEND_WIDE_VECTORS)
constexpr int LANES = 16, PANEL_VECTORS = 4;
#elif defined(__AVX__)
constexpr int LANES = 8, PANEL_VECTORS = 2;
#elif defined(__aarch64__)
constexpr int LANES = 4, PANEL_VECTORS = 4;
#else
constexpr int LANES = 4, PANEL_VECTORS = 2;
#endif

using Index = int64_t;
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef float UnalignedVec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

constexpr Index LINE = 16;  // floats in a cache line

INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }
INLINE Vec splat(float value) { return value - Vec{}; }

// Unlike memcpy, these cannot alias a pointer or a stride, so loops keep those in registers.
INLINE Vec load(const float* from) { return *(const UnalignedVec*)from; }
INLINE void store(float* to, Vec value) { *(UnalignedVec*)to = value; }
INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }

INLINE float sum_of_lanes(Vec value) {
  typedef float Four __attribute__((vector_size(16)));
  Four quarters[LANES / 4];
  memcpy(quarters, &value, sizeof value);
  Four sum = quarters[0];
  UNROLLED for (int quarter = 1; quarter < LANES / 4; quarter++) sum += quarters[quarter];
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// These keep a NaN in `value`, so that a diverged model is noticed.
#if defined(__AVX512F__)
INLINE Vec at_least(Vec value, Vec bound) { return _mm512_max_ps(bound, value); }
INLINE Vec at_most(Vec value, Vec bound) { return _mm512_min_ps(bound, value); }
#elif defined(__AVX__) && !defined(PRETEND_WIDE_VECTORS)
INLINE Vec at_least(Vec value, Vec bound) { return _mm256_max_ps(bound, value); }
INLINE Vec at_most(Vec value, Vec bound) { return _mm256_min_ps(bound, value); }
#else
INLINE Vec at_least(Vec value, Vec bound) { return bound > value ? bound : value; }
INLINE Vec at_most(Vec value, Vec bound) { return bound < value ? bound : value; }
#endif

// Spelled out, because GCC's tuning for AMD splits a chain of these into products and sums.
INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(__FMA__) && !defined(PRETEND_WIDE_VECTORS)
  return _mm256_fmadd_ps(a, b, sum);
#else
  return a * b + sum;
#endif
}

// Two bf16 numbers in each 32-bit lane. Ties round away from zero.
INLINE Vec bf16_pairs(Vec low, Vec high) {
  return (Vec)((((Bits)low + 0x8000u) >> 16) | (((Bits)high + 0x8000u) & 0xffff0000u));
}

// Adds the products of both halves of each lane: twice the work of `multiply_add`.
#if defined(__AVX512BF16__)
constexpr bool HAS_PAIR_INSTRUCTION = true;
INLINE Vec multiply_add_pairs(Bits a, Bits b, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && !defined(PRETEND_WIDE_VECTORS)
constexpr bool HAS_PAIR_INSTRUCTION = true;
INLINE Vec multiply_add_pairs(Bits a, Bits b, Vec sum) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
#else
constexpr bool HAS_PAIR_INSTRUCTION = false;
INLINE Vec multiply_add_pairs(Bits a, Bits b, Vec sum) {
  sum += (Vec)(a & 0xffff0000u) * (Vec)(b & 0xffff0000u);
  return sum + (Vec)(a << 16) * (Vec)(b << 16);
}
#endif

INLINE Vec rounded_to_bf16(Vec value) { return (Vec)(((Bits)value + 0x8000u) & 0xffff0000u); }

INLINE Vec rounded_to_fp16(Vec value) {
  // Adding a number 2^13 times as large pushes the 13 spare bits out of the mantissa.
  Vec binade = at_least((Vec)((Bits)value & 0x7f800000u), splat(0x1p-14f));
  Vec shift = binade * 0x1.8p13f;
  Vec rounded = (value + shift) - shift;
  // What fp16 cannot hold must become infinite, since loss scaling watches for that.
  return (rounded * 0x1p112f) * 0x1p-112f;
}

// Numbers below 1e-38 count as zero while this lives, since some x86 cores are very slow on them.
struct FlushDenormals {
#if defined(__SSE2__)
  unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};
