// A linear layer's three kinds of product, with operands rounded as the pass asks.
//
// With PAIRED_BF16, the first half of the summed axis shares its 32-bit words with the second half.
// That takes no shuffles, whether the axis runs along the rows or across them.
#pragma once
#include "amx.h"

INLINE Vec rounded(Vec value, Rounding rounding) {
  return rounding == ROUNDED_FP16 ? rounded_to_fp16(value) : rounded_to_bf16(value);
}

// For a sum over the rows. Returns how many there are in `to`, which may be `from`.
inline Index round_across_rows(Matrix to, Matrix from, Index rows, Index width, Rounding rounding) {
  const Index kept = rounding == PAIRED_BF16 ? (rows + 1) / 2 : rows;
  for (Index row = 0; row < kept; row++)
    for (Index k = 0; k < width; k += LANES) {
      Vec value = load(from[row] + k);
      if (rounding != PAIRED_BF16) value = rounded(value, rounding);
      else value = bf16_pairs(value, row + kept < rows ? load(from[row + kept] + k) : Vec{});
      store(to[row] + k, value);
    }
  return kept;
}

// For a sum along each row. Returns the width in `to`.
inline Index round_along_rows(Matrix to, Matrix from, Index rows, Index width, Rounding rounding) {
  if (rounding != PAIRED_BF16) {
    round_across_rows(to, from, rows, width, rounding);
    return width;
  }
  const Index half = width / 2;
  for (Index row = 0; row < rows; row++)
    for (Index k = 0; k < half; k += LANES)
      store(to[row] + k, bf16_pairs(load(from[row] + k), load(from[row] + half + k)));
  return half;
}

enum Direction { TO_OUTPUTS, TO_INPUTS };

// A weight as the right operand of a product.
struct Layer {
  Matrix right;
  Index depth, columns;
  const float* weight;  // [outputs, inputs]
  Direction direction;
  Rounding rounding;

  Layer(Scratch& scratch, const float* weight, Index outputs, Index inputs, Direction direction,
        Rounding rounding)
      : depth(direction == TO_OUTPUTS ? inputs : outputs),
        columns(direction == TO_OUTPUTS ? outputs : inputs),
        weight(weight),
        direction(direction),
        rounding(rounding) {
    right = scratch.take(depth, columns);
  }

  // Fills one thread's share of `right`. It is redone in each sweep, since weights change.
  void arrange(Index part, Index parts) const {
    const Range share = share_of(columns / LANES, part, parts);
    const Index first = share.begin * LANES, width = share.end * LANES - first;
    if (direction == TO_INPUTS) {
      for (Index k = 0; k < depth; k++)
        memcpy(right[k] + first, weight + k * columns + first, width * sizeof(float));
    } else {
      for (Index column = first; column < first + width; column += LANES)
        for (Index k = 0; k < depth; k++)
          UNROLLED for (int lane = 0; lane < LANES; lane++)
            right[k][column + lane] = weight[(column + lane) * depth + k];
    }
    if (rounding != FP32)
      round_across_rows(right.from(0, first), right.from(0, first), depth, width, rounding);
  }
};

template <class... Layers>
void arrange(const Pass& pass, const Layers&... layers) {
  in_parallel(pass.parts, [&](Index part) { (layers.arrange(part, pass.parts), ...); });
}

// One thread's products, of at most TILE rows.
struct Multiplier {
  Rounding rounding;
  Matrix left_copy, right_copy;
  Upcoming upcoming;

  Multiplier(Scratch& scratch, Index units, Rounding rounding)
      : rounding(rounding),
        left_copy(scratch.take(TILE, 2 * units)),
        right_copy(scratch.take(TILE, 2 * units)) {}

  // Has the next product fetch the tile that begins at `first`.
  template <class... Arrays>
  void prefetch(Index first, Index end, Arrays... arrays) {
    (upcoming.add(arrays, {first, smaller(first + TILE, end)}), ...);
  }

  // result = start + values x layer
  void apply(const Layer& layer, Matrix result, Matrix values, Index rows, Matrix start = {}) {
    Index depth = layer.depth;
    if (rounding != FP32) {
      depth = round_along_rows(left_copy, values, rows, depth, rounding);
      values = left_copy;
    }
    run({result, start, values.data, values.stride, 1, layer.right, rows, depth, layer.columns});
  }

  // gradient [left_width, right_width] += left^T x right
  void add_outer(Matrix gradient, Matrix left, Index left_width, Matrix right, Index right_width,
                 Index rows) {
    if (rounding != FP32) {
      round_across_rows(left_copy, left, rows, left_width, rounding);
      rows = round_across_rows(right_copy, right, rows, right_width, rounding);
      left = left_copy, right = right_copy;
    }
    run({gradient, gradient, left.data, 1, left.stride, right, left_width, rows, right_width});
  }

  void run(const Product& product) {
    if (rounding == PAIRED_BF16) multiply_pairs(product, upcoming);
    else multiply<false>(product, upcoming);
    upcoming = {};
  }
};
