// What the kernels know of one pass over a batch, and how its edges are divided among threads.
#pragma once
#include "simd.h"

constexpr Index RADIAL = 4;     // radial basis functions; smaller models are padded to this
constexpr Index CHANNELS = 16;  // three-body channels, likewise
constexpr Index TILE = 96;      // edges that go through a whole MLP together, in the L2 cache

enum Rounding : Index { FP32, ROUNDED_BF16, ROUNDED_FP16, PAIRED_BF16 };

// Mirrored in `calls.py`. The index arrays are those of `Graphs`.
struct Pass {
  Index atoms, edges, near_edges;
  Index units;  // a multiple of 2 LANES
  Index parts;  // threads
  Rounding rounding;
  const Index *centre, *neighbour, *near, *near_centre;
  float* scratch;  // `scratch_size` floats
};

// Mirrored in `calls.py`. Rows are contiguous; `data` is null for an absent matrix.
struct Matrix {
  float* data;
  Index stride;

  INLINE float* operator[](Index row) const { return data + row * stride; }
  INLINE Matrix from(Index row, Index column = 0) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
};

// Rows a power of two apart would compete for the same few sets of the cache.
INLINE Index padded(Index width) { return width + LINE; }

struct Scratch {
  float* next;

  Matrix take(Index rows, Index width) {
    Matrix matrix{next, padded(width)};
    next += (rows * matrix.stride + LINE - 1) / LINE * LINE;
    return matrix;
  }

  float* take_row(Index width) { return take(1, width).data; }

  Matrix take_zeros(Index rows, Index width) {
    Matrix matrix = take(rows, width);
    memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
    return matrix;
  }
};

// Bounds in floats: an MLP's weights or their gradient, and that with five tiles and a row.
INLINE Index shared_scratch_size(Index units) { return (4 * units + 64) * padded(units + 32); }
INLINE Index part_scratch_size(Index units) {
  return shared_scratch_size(units) + (5 * TILE + 2) * padded(2 * units + 32);
}

INLINE Scratch shared_scratch(const Pass& pass) { return {pass.scratch}; }
INLINE Scratch part_scratch(const Pass& pass, Index part) {
  return {pass.scratch + shared_scratch_size(pass.units) + part * part_scratch_size(pass.units)};
}

struct Range {
  Index begin, end;

  INLINE bool has(Index index) const { return begin <= index && index < end; }
};

inline Index count_below(const Index* ascending, Index size, Index bound) {
  Index low = 0, high = size;
  while (low < high) {
    Index middle = (low + high) / 2;
    if (ascending[middle] < bound) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A thread owns a range of atoms with their edges, and writes no other atom's row. So nothing is
// atomic, and the order of every sum depends on the number of threads alone.
struct Part {
  Range atoms, edges, near_edges;
  Scratch scratch;

  Part(const Pass& pass, Index part) : scratch(part_scratch(pass, part)) {
    auto first_atom = [&](Index of) {
      if (of == pass.parts) return pass.atoms;
      return of == 0 || pass.edges == 0 ? 0 : pass.centre[pass.edges * of / pass.parts];
    };
    atoms = {first_atom(part), first_atom(part + 1)};
    edges = {count_below(pass.centre, pass.edges, atoms.begin),
             count_below(pass.centre, pass.edges, atoms.end)};
    near_edges = {count_below(pass.near_centre, pass.near_edges, atoms.begin),
                  count_below(pass.near_centre, pass.near_edges, atoms.end)};
  }
};

template <class Work>
void in_parallel(Index parts, Work work) {
#pragma omp parallel for schedule(static, 1) num_threads(parts) if (parts > 1)
  for (Index part = 0; part < parts; part++) {
    [[maybe_unused]] FlushDenormals flushing;
    work(part);
  }
}

template <class Work>
void for_each_part(const Pass& pass, Work work) {
  in_parallel(pass.parts, [&](Index number) {
    Part part(pass, number);
    work(part);
  });
}

INLINE Range share_of(Index count, Index part, Index parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// Each part must have taken its own sum [rows, width] first from its scratch.
inline void add_gradients_of_parts(const Pass& pass, Matrix gradient, Index rows, Index width) {
  in_parallel(pass.parts, [&](Index number) {
    Range share = share_of(rows, number, pass.parts);
    for (Index part = 0; part < pass.parts; part++) {
      Matrix own = part_scratch(pass, part).take(rows, width);
      for (Index row = share.begin; row < share.end; row++)
        for (Index k = 0; k < width; k += LANES) add_to(gradient[row] + k, load(own[row] + k));
    }
  });
}
