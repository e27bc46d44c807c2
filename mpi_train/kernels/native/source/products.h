// Matrix products on operands that are already in the cache, so that nothing is packed per call.
#pragma once
#include "pass.h"

constexpr int BLOCK_ROWS = 6;

// Rows of the large arrays that are needed next. Fetching them a few cache lines at a time during
// a product hides the main memory's latency behind the arithmetic.
struct Upcoming {
  static constexpr int MOST = 4;
  const float *next[MOST], *end[MOST];
  int count = 0;
  Index lines = 0, lines_per_block = 0;

  void add(Matrix array, Range rows) {
    if (!array.data || rows.begin >= rows.end || count == MOST) return;
    next[count] = array[rows.begin], end[count] = array[rows.end];
    lines += (end[count] - next[count]) / LINE + 1, count++;
  }

  void spread_over(Index blocks) { lines_per_block = lines / (blocks + 1) + 1; }

  INLINE void fetch_some() {
    if (count == 0) return;
    const float* line = next[count - 1];
    for (Index i = 0; i < lines_per_block && line < end[count - 1]; i++, line += LINE)
      __builtin_prefetch(line, 0, 2);
    next[count - 1] = line;
    if (line >= end[count - 1]) count--;
  }
};

// result = start + left x right. `start` may be absent, `result` itself, or a bias with stride 0.
struct Product {
  Matrix result, start;
  float* left;  // [rows, depth], with the two strides below
  Index left_row_stride, left_depth_stride;
  Matrix right;  // [depth, columns]
  Index rows, depth, columns;
};

// One block of the result, which stays in the registers.
template <int ROWS, int VECTORS, bool PAIRED>
INLINE void multiply_block(const Product& p, Index row, Index column) {
  Vec sums[ROWS][VECTORS];
  UNROLLED for (int r = 0; r < ROWS; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++)
      sums[r][v] = p.start.data ? load(p.start[row + r] + column + v * LANES) : Vec{};

  const float* left = p.left + row * p.left_row_stride;
  const float* right = p.right.data + column;
  const Index row_stride = p.left_row_stride, left_step = p.left_depth_stride;
  const Index right_step = p.right.stride;
#pragma GCC unroll 2
  for (Index k = p.depth; k > 0; k--, left += left_step, right += right_step) {
    Vec factors[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) factors[v] = load(right + v * LANES);
    UNROLLED for (int r = 0; r < ROWS; r++) {
      if constexpr (PAIRED) {
        uint32_t pair;
        memcpy(&pair, left + r * row_stride, sizeof pair);
        UNROLLED for (int v = 0; v < VECTORS; v++)
          sums[r][v] = multiply_add_pairs(Bits{} + pair, (Bits)factors[v], sums[r][v]);
      } else {
        Vec factor = splat(left[r * row_stride]);
        UNROLLED for (int v = 0; v < VECTORS; v++)
          sums[r][v] = multiply_add(factor, factors[v], sums[r][v]);
      }
    }
  }
  const Matrix result = p.result.from(row, column);
  UNROLLED for (int r = 0; r < ROWS; r++)
    UNROLLED for (int v = 0; v < VECTORS; v++) store(result[r] + v * LANES, sums[r][v]);
}

// These columns of `right` stay in the L1 cache while all rows of `left` pass by.
template <int VECTORS, bool PAIRED>
__attribute__((noinline)) void multiply_panel(const Product& p, Index column, Upcoming& upcoming) {
  Index row = 0;
  for (; row + BLOCK_ROWS <= p.rows; row += BLOCK_ROWS) {
    upcoming.fetch_some();
    multiply_block<BLOCK_ROWS, VECTORS, PAIRED>(p, row, column);
  }
  for (; row + 2 <= p.rows; row += 2) multiply_block<2, VECTORS, PAIRED>(p, row, column);
  if (row < p.rows) multiply_block<1, VECTORS, PAIRED>(p, row, column);
}

template <bool PAIRED>
void multiply(const Product& p, Upcoming& upcoming) {
  upcoming.spread_over(p.rows / BLOCK_ROWS * (p.columns / (PANEL_VECTORS * LANES)));
  Index column = 0;
  for (; column + PANEL_VECTORS * LANES <= p.columns; column += PANEL_VECTORS * LANES)
    multiply_panel<PANEL_VECTORS, PAIRED>(p, column, upcoming);
  for (; column + 2 * LANES <= p.columns; column += 2 * LANES)
    multiply_panel<2, PAIRED>(p, column, upcoming);
  if (column < p.columns) multiply_panel<1, PAIRED>(p, column, upcoming);
}
