// The pointwise functions, written once for plain vectors and for dual numbers.
//
// On dual numbers, a forward formula gives the tangent, and a backward formula gives the adjoint
// together with the curvature (see `tape.py`).
#pragma once
#include "pass.h"

struct Dual {
  Vec value, tangent;
};

INLINE Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.tangent * b.value + a.value * b.tangent};
}
INLINE Dual operator*(Vec a, Dual b) { return {a * b.value, a * b.tangent}; }

// exp(-x) = 2^n 2^f with |f| <= 1/2. A ratio of two quadratics gives 2^f to a relative 5e-7,
// and shares the division that the sigmoid needs anyway.
INLINE Vec sigmoid(Vec x) {
  const Vec bounded = at_most(at_least(x, splat(-40)), splat(40));
  const Vec to_base_two = splat(-1.44269504f);
  const Vec shifted = multiply_add(bounded, to_base_two, splat(0x1.8p23f));  // n, in its low bits
  const Vec f = multiply_add(bounded, to_base_two, 0x1.8p23f - shifted);
  const Vec even = multiply_add(f, f, splat(25.0389861f));
  const Vec above = multiply_add(f, splat(8.67779736f), even);
  const Vec below = multiply_add(f, splat(-8.67779736f), even);
  return below / (below + (Vec)((Bits)above + ((Bits)shifted << 23)));
}

// A loop of its own, four vectors at a time: a sigmoid is a long chain of dependent operations,
// and among other work too few of those chains overlap. `to` may be `from`.
inline void sigmoid_of_row(float* to, const float* from, Index width) {
  Index k = 0;
  for (; k + 4 * LANES <= width; k += 4 * LANES) {
    Vec values[4];
    UNROLLED for (int v = 0; v < 4; v++) values[v] = sigmoid(load(from + k + v * LANES));
    UNROLLED for (int v = 0; v < 4; v++) store(to + k + v * LANES, values[v]);
  }
  for (; k < width; k += LANES) store(to + k, sigmoid(load(from + k)));
}

// A function's value and its first derivative.
template <class Number>
struct Curve {
  Number value, slope;
};

// `s` is sigmoid(x).
INLINE Curve<Vec> silu(Vec x, Vec s) {
  const Vec value = x * s;
  return {value, multiply_add(value, 1.0f - s, s)};
}

INLINE Curve<Dual> silu(Dual x, Vec s) {
  const Vec value = x.value * s, rest = 1.0f - s;
  const Vec slope = s + value * rest, bend = rest * (s + s + value * (rest - s));
  return {{value, slope * x.tangent}, {slope, bend * x.tangent}};
}

// The sigmoid's derivatives follow from its value s, which the forward sweep stores.
INLINE Curve<Vec> stored_sigmoid(Vec s) { return {s, s - s * s}; }

INLINE Curve<Dual> stored_sigmoid(Vec s, Vec input_tangent) {
  const Vec slope = s - s * s, tangent = slope * input_tangent;
  return {{s, tangent}, {slope, tangent * (1.0f - (s + s))}};
}

// silu(a) sigmoid(b): how a gated MLP joins its two branches.
template <class Number>
struct Gate {
  Curve<Number> a, b;

  INLINE Number value() const { return a.value * b.value; }
  INLINE Number slope_for_a() const { return a.slope * b.value; }
  INLINE Number slope_for_b() const { return a.value * b.slope; }
};

// One edge's two branches, [2 units]: a, then b. The forward sweep leaves sigmoid(b) in b's place.
struct GateRow {
  const float *branches, *sigmoid_of_a;
  Index units;

  // `spare` is [units].
  INLINE GateRow(const float* branches, Index units, float* spare)
      : branches(branches), sigmoid_of_a(spare), units(units) {
    sigmoid_of_row(spare, branches, units);
  }

  static INLINE GateRow in_forward_sweep(float* branches, Index units, float* spare) {
    sigmoid_of_row(branches + units, branches + units, units);
    return {branches, units, spare};
  }

  INLINE Gate<Vec> at(Index k) const {
    return {silu(load(branches + k), load(sigmoid_of_a + k)),
            stored_sigmoid(load(branches + units + k))};
  }

  INLINE Gate<Dual> at(Index k, const float* tangent) const {
    return {silu(Dual{load(branches + k), load(tangent + k)}, load(sigmoid_of_a + k)),
            stored_sigmoid(load(branches + units + k), load(tangent + units + k))};
  }
};

// One edge's radial basis values, or their tangents. Weights and gradients are [RADIAL, units].
struct Radial {
  float values[RADIAL];

  INLINE explicit Radial(const float* row) { memcpy(values, row, sizeof values); }

  INLINE Vec times(Matrix weight, Index k) const {
    Vec sum = values[0] * load(weight[0] + k);
    UNROLLED for (int n = 1; n < RADIAL; n++) sum += values[n] * load(weight[n] + k);
    return sum;
  }

  INLINE void add_gradient(Matrix gradient, Index k, Vec cotangent) const {
    UNROLLED for (int n = 0; n < RADIAL; n++) add_to(gradient[n] + k, values[n] * cotangent);
  }

  // The tangent sweep's share. `adjoint` carries the curvature as its tangent.
  INLINE void add_gradient(Matrix gradient, Index k, const Radial& tangent, Dual adjoint) const {
    UNROLLED for (int n = 0; n < RADIAL; n++)
      store(gradient[n] + k, load(gradient[n] + k) + values[n] * adjoint.tangent +
                                 tangent.values[n] * adjoint.value);
  }
};

// A row of `units` values times the transpose of a [RADIAL, units] weight.
struct RadialSums {
  Vec sums[RADIAL] = {};

  INLINE void add(Matrix weight, Index k, Vec values) {
    UNROLLED for (int n = 0; n < RADIAL; n++) sums[n] += values * load(weight[n] + k);
  }

  INLINE void write(float* row) const {
    UNROLLED for (int n = 0; n < RADIAL; n++) row[n] = sum_of_lanes(sums[n]);
  }
};

// One edge's weight x radial basis, or the SiLU of that.
template <bool ACTIVATED>
struct RadialRow {
  float *projected, *sigmoids;

  // `spare` is [2 units].
  INLINE RadialRow(const Radial& radial, Matrix weight, Index units, float* spare)
      : projected(spare), sigmoids(spare + units) {
    for (Index k = 0; k < units; k += LANES) store(projected + k, radial.times(weight, k));
    if (ACTIVATED) sigmoid_of_row(sigmoids, projected, units);
  }

  INLINE Curve<Vec> at(Index k) const {
    const Vec x = load(projected + k);
    return ACTIVATED ? silu(x, load(sigmoids + k)) : Curve<Vec>{x, splat(1)};
  }

  INLINE Curve<Dual> at(Index k, Vec tangent) const {
    const Dual x{load(projected + k), tangent};
    return ACTIVATED ? silu(x, load(sigmoids + k)) : Curve<Dual>{x, {splat(1), Vec{}}};
  }
};
