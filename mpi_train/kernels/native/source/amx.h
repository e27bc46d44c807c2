// bf16 products on Intel's matrix unit, whose eight registers each hold 16 x 16 words.
#pragma once
#include "products.h"

#if defined(PRETEND_WIDE_VECTORS)
// What the instructions do, so that the code below is tested on any processor.
constexpr bool HAS_AMX = true;

struct Amx {
  Vec registers[8][16];

  template <int R>
  void load(Matrix from) {
    for (int row = 0; row < 16; row++) registers[R][row] = from.data ? ::load(from[row]) : Vec{};
  }

  template <int R>
  void store(Matrix to) {
    for (int row = 0; row < 16; row++) ::store(to[row], registers[R][row]);
  }

  template <int SUM, int LEFT, int RIGHT>
  __attribute__((noinline)) void multiply_add() {
    for (int row = 0; row < 16; row++)
      for (int k = 0; k < 16; k++)
        registers[SUM][row] = multiply_add_pairs(Bits{} + ((Bits)registers[LEFT][row])[k],
                                                 (Bits)registers[RIGHT][k], registers[SUM][row]);
  }
};

#elif defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

// Linux lets a process use the unit only after it has asked.
constexpr long ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18;
const bool HAS_AMX = syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;

// In assembly, because GCC's intrinsics do not tell the optimiser that they touch memory.
struct Amx {
  Amx() {
    struct alignas(64) {
      uint8_t palette = 1, unused[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    static_assert(sizeof shapes == 64);
    asm volatile("ldtilecfg %0" ::"m"(shapes) : "memory");
  }

  ~Amx() { asm volatile("tilerelease"); }

  template <int R>
  INLINE void load(Matrix from) {
    if (!from.data) asm volatile("tilezero %%tmm%c0" ::"n"(R));
    else
      asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from.data), "r"(from.stride), "n"(R)
                   : "memory");
  }

  template <int R>
  INLINE void store(Matrix to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to.data), "r"(to.stride), "n"(R)
                 : "memory");
  }

  template <int SUM, int LEFT, int RIGHT>
  INLINE void multiply_add() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(SUM), "n"(LEFT), "n"(RIGHT));
  }
};

#else
#define NO_AMX
#endif

#ifdef NO_AMX
inline Index multiply_on_amx(const Product&, Upcoming&) { return 0; }
#else
// One 32 x 32 block: sums in registers 0 to 3, the left operand in 4 and 5, the right in 6 and 7.
INLINE void multiply_amx_block(Amx& amx, Matrix result, Matrix start, Matrix left, Matrix right,
                               Index depth) {
  amx.load<0>(start), amx.load<1>(start.from(0, 16));
  amx.load<2>(start.from(16)), amx.load<3>(start.from(16, 16));
  for (Index k = 0; k < depth; k += 16) {
    amx.load<4>(left.from(0, k)), amx.load<6>(right.from(k));
    amx.multiply_add<0, 4, 6>();
    amx.load<7>(right.from(k, 16));
    amx.multiply_add<1, 4, 7>();
    amx.load<5>(left.from(16, k));
    amx.multiply_add<2, 5, 6>(), amx.multiply_add<3, 5, 7>();
  }
  amx.store<0>(result), amx.store<1>(result.from(0, 16));
  amx.store<2>(result.from(16)), amx.store<3>(result.from(16, 16));
}

// Does the rows that fill whole blocks, and returns how many those are.
inline Index multiply_on_amx(const Product& p, Upcoming& upcoming) {
  const Index rows = HAS_AMX && p.depth % 16 == 0 ? p.rows / 32 * 32 : 0;
  if (rows == 0) return 0;
  upcoming.spread_over(rows / 32 * (p.columns / 32));
  Amx amx;
  alignas(64) float turned[32 * TILE / 2];  // the unit cannot read a transposed operand
  for (Index row = 0; row < rows; row += 32) {
    Matrix left{p.left + row * p.left_row_stride, p.left_row_stride};
    if (p.left_depth_stride != 1) {
      for (Index k = 0; k < p.depth; k++)
        UNROLLED for (Index r = 0; r < 32; r++)
          memcpy(turned + r * TILE / 2 + k, left.data + k * p.left_depth_stride + r, sizeof(float));
      left = {turned, TILE / 2};
    }
    for (Index column = 0; column < p.columns; column += 32) {
      upcoming.fetch_some();
      multiply_amx_block(amx, p.result.from(row, column), p.start.from(row, column), left,
                         p.right.from(0, column), p.depth);
    }
  }
  return rows;
}
#endif

inline void multiply_pairs(Product p, Upcoming& upcoming) {
  const Index done = multiply_on_amx(p, upcoming);
  p.result = p.result.from(done), p.start = p.start.from(done);
  p.left += done * p.left_row_stride, p.rows -= done;
  multiply<true>(p, upcoming);
}
