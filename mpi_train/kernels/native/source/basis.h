// The radial basis and the three-body tensor of `model/m3gnet/basis.py`.
//
// A power of u_ij . u_ik is a weighted sum of products of the two directions' monomials, and so
// is a Legendre polynomial. Monomials therefore serve here as the harmonics do there:
//
//   moments[m] = legendre[m] * sum over k of monomial_m(u_ik) bessel_ik      (for each atom)
//   tensor_ij  = envelope_ij * (sum over m of monomial_m(u_ij) moments[m] - bessel_ij)
#pragma once
#include "activations.h"

constexpr int BESSEL_POWERS = 4, MONOMIALS = 20;

// Mirrored in `basis.py`. Every table has CHANNELS columns, and zeros in those that are unused.
struct Basis {
  double threebody_cutoff;      // Å
  Matrix radial_frequency;      // [1], 1/Å
  Matrix radial_mixing;         // [RADIAL], from sin(frequency r) / r to the basis
  Matrix bessel_frequency;      // [1], 1/Å
  Matrix of_sine, of_cosine;    // [BESSEL_POWERS], factors of 1/r, 1/r^2, ...
  Matrix legendre;              // [MONOMIALS], the last table
  Matrix vector;                // [edges, 3], Å
  Matrix radial_slope;          // [edges, RADIAL], d/dr
  Matrix bessel, bessel_slope;  // [near edges, CHANNELS], with the envelope
  Matrix moments;               // [atoms, MONOMIALS CHANNELS]
};

struct Wave {
  Vec sine, cosine;

  INLINE explicit Wave(Vec phase) {
    const Vec shifted = phase * 0.318309886f + 0x1.8p23f, half_turns = shifted - 0x1.8p23f;
    const Vec x = (phase - half_turns * 3.140625f) - half_turns * 9.67653590e-4f;  // pi, in two
    sine = cosine = splat(1);
    UNROLLED for (int n = 12; n > 0; n -= 2) {  // Taylor's series, from its last term
      sine = 1.0f - sine * (x * x * (1.0f / (n * (n + 1))));
      cosine = 1.0f - cosine * (x * x * (1.0f / (n * (n - 1))));
    }
    const Bits sign = (Bits)shifted << 31;
    sine = (Vec)((Bits)(sine * x) ^ sign), cosine = (Vec)((Bits)cosine ^ sign);
  }
};

struct Bond {
  float length, inverse, unit[3];

  INLINE explicit Bond(const float* v)
      : length(__builtin_sqrtf(v[0] * v[0] + v[1] * v[1] + v[2] * v[2])),
        inverse(1 / length),
        unit{v[0] * inverse, v[1] * inverse, v[2] * inverse} {}

  INLINE float along(const float* v) const {
    return unit[0] * v[0] + unit[1] * v[1] + unit[2] * v[2];
  }

  // Calls visit(m, value, gradient) for x^a y^b z^c with a + b + c < 4; c runs fastest.
  template <class Visit>
  INLINE void for_each_monomial(Visit visit) const {
    float powers[3][4], slopes[3][4];
    UNROLLED for (int axis = 0; axis < 3; axis++) {
      powers[axis][0] = 1, slopes[axis][0] = 0;
      UNROLLED for (int p = 1; p < 4; p++) {
        powers[axis][p] = powers[axis][p - 1] * unit[axis];
        slopes[axis][p] = p * powers[axis][p - 1];
      }
    }
    int m = 0;
    UNROLLED for (int a = 0; a < 4; a++)
      UNROLLED for (int b = 0; b < 4; b++)
        UNROLLED for (int c = 0; c < 4; c++)
          if (a + b + c < 4) {
            const float x = powers[0][a], y = powers[1][b], z = powers[2][c];
            const float gradient[3] = {slopes[0][a] * y * z, x * slopes[1][b] * z,
                                       x * y * slopes[2][c]};
            visit(m++, x * y * z, gradient);
          }
  }
};

INLINE Curve<float> envelope_at(const Basis& basis, float length) {
  const float inverse_cutoff = 1 / basis.threebody_cutoff, q = length * inverse_cutoff;
  const float slope = -30 * q * q * (1 - q) * (1 - q) * inverse_cutoff;
  return {1 + q * q * q * ((15 - 6 * q) * q - 10), slope};
}

// Calls work(atom, its near edges, first channel) for each vector of channels.
template <class Work>
INLINE void for_each_centre(const Pass& pass, const Part& part, Work work) {
  for (Index begin = part.near_edges.begin, end = begin; begin < part.near_edges.end; begin = end) {
    while (end < part.near_edges.end && pass.near_centre[end] == pass.near_centre[begin]) end++;
    for (Index c = 0; c < CHANNELS; c += LANES) work(pass.near_centre[begin], Range{begin, end}, c);
  }
}

inline void radial_basis(const Basis& basis, Index edge, float* radial) {
  const Bond bond(basis.vector[edge]);
  RadialSums values, slopes;
  for (Index k = 0; k < 2 * RADIAL; k += LANES) {
    const Vec frequency = load(basis.radial_frequency[0] + k);
    const Wave wave(frequency * bond.length);
    const Vec value = wave.sine * bond.inverse;
    values.add(basis.radial_mixing, k, value);
    slopes.add(basis.radial_mixing, k, (frequency * wave.cosine - value) * bond.inverse);
  }
  values.write(radial);
  slopes.write(basis.radial_slope[edge]);
}

INLINE Curve<Vec> bessel_at(const Basis& basis, const Bond& bond, Index c) {
  const Vec frequency = load(basis.bessel_frequency[0] + c);
  const Wave wave(frequency * bond.length);
  Vec value{}, slope{};
  float power = 1;
  UNROLLED for (int p = 0; p < BESSEL_POWERS; p++) {
    power *= bond.inverse;
    const Vec a = power * load(basis.of_sine[p] + c), b = power * load(basis.of_cosine[p] + c);
    const Vec term = a * wave.sine + b * wave.cosine;
    value += term;
    slope += frequency * (a * wave.cosine - b * wave.sine) - (p + 1) * bond.inverse * term;
  }
  const auto envelope = envelope_at(basis, bond.length);
  return {envelope.value * value, envelope.slope * value + envelope.value * slope};
}

extern "C" void basis_forward(const Pass& pass, const Basis& basis, Matrix radial, Matrix tensor) {
  for_each_part(pass, [=](Part& part) {
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++)
      radial_basis(basis, edge, radial[edge]);
    for_each_centre(pass, part, [&](Index atom, Range edges, Index c) {
      Vec moments[MONOMIALS] = {};
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        const auto bessel = bessel_at(basis, bond, c);
        store(basis.bessel[near] + c, bessel.value);
        store(basis.bessel_slope[near] + c, bessel.slope);
        bond.for_each_monomial(
            [&](int m, float value, const float*) { moments[m] += value * bessel.value; });
      }
      for (int m = 0; m < MONOMIALS; m++) {
        moments[m] *= load(basis.legendre[m] + c);
        store(basis.moments[atom] + m * CHANNELS + c, moments[m]);
      }
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        Vec sum = -load(basis.bessel[near] + c);
        bond.for_each_monomial(
            [&](int m, float value, const float*) { sum += value * moments[m]; });
        store(tensor[near] + c, envelope_at(basis, bond.length).value * sum);
      }
    });
  });
}

extern "C" void basis_adjoint(const Pass& pass, const Basis& basis, Matrix radial, Matrix tensor,
                              Matrix vector) {
  for_each_part(pass, [=](Part& part) {
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const Bond bond(basis.vector[edge]);
      float stretch = 0;
      for (int n = 0; n < RADIAL; n++) stretch += radial[edge][n] * basis.radial_slope[edge][n];
      for (int axis = 0; axis < 3; axis++) vector[edge][axis] = stretch * bond.unit[axis];
    }
    for_each_centre(pass, part, [&](Index atom, Range edges, Index c) {
      Vec adjoints[MONOMIALS] = {};  // of the sums over k
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        const Vec inner = envelope_at(basis, bond.length).value * load(tensor[near] + c);
        bond.for_each_monomial(
            [&](int m, float value, const float*) { adjoints[m] += value * inner; });
      }
      for (int m = 0; m < MONOMIALS; m++) adjoints[m] *= load(basis.legendre[m] + c);
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        const auto envelope = envelope_at(basis, bond.length);
        const Vec given = load(tensor[near] + c), inner = envelope.value * given;
        const Vec bessel = load(basis.bessel[near] + c);
        Vec sum = -bessel, bessel_adjoint = -inner, turns[3] = {};
        bond.for_each_monomial([&](int m, float value, const float* gradient) {
          const Vec moment = load(basis.moments[atom] + m * CHANNELS + c);
          const Vec adjoint = inner * moment + bessel * adjoints[m];
          sum += value * moment, bessel_adjoint += value * adjoints[m];
          UNROLLED for (int axis = 0; axis < 3; axis++) turns[axis] += gradient[axis] * adjoint;
        });
        float turn[3];
        for (int axis = 0; axis < 3; axis++) turn[axis] = sum_of_lanes(turns[axis]) * bond.inverse;
        const Vec stretches =
            bessel_adjoint * load(basis.bessel_slope[near] + c) + envelope.slope * given * sum;
        const float stretch = sum_of_lanes(stretches) - bond.along(turn);
        for (int axis = 0; axis < 3; axis++)
          vector[pass.near[near]][axis] += turn[axis] + stretch * bond.unit[axis];
      }
    });
  });
}

// How an edge's length and direction change along its tangent.
struct Motion {
  float stretch, turn[3];

  INLINE Motion(const Bond& bond, const float* tangent)
      : stretch(bond.along(tangent)) {
    for (int axis = 0; axis < 3; axis++)
      turn[axis] = (tangent[axis] - stretch * bond.unit[axis]) * bond.inverse;
  }

  INLINE float of(const float* gradient) const {
    return gradient[0] * turn[0] + gradient[1] * turn[1] + gradient[2] * turn[2];
  }
};

extern "C" void basis_tangent(const Pass& pass, const Basis& basis, Matrix vector, Matrix radial,
                              Matrix tensor) {
  for_each_part(pass, [=](Part& part) {
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const float stretch = Bond(basis.vector[edge]).along(vector[edge]);
      for (int n = 0; n < RADIAL; n++) radial[edge][n] = stretch * basis.radial_slope[edge][n];
    }
    for_each_centre(pass, part, [&](Index atom, Range edges, Index c) {
      Vec tangents[MONOMIALS] = {};  // of the moments
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        const Motion motion(bond, vector[pass.near[near]]);
        const Dual bessel{load(basis.bessel[near] + c),
                          motion.stretch * load(basis.bessel_slope[near] + c)};
        bond.for_each_monomial([&](int m, float value, const float* gradient) {
          tangents[m] += value * bessel.tangent + motion.of(gradient) * bessel.value;
        });
      }
      for (int m = 0; m < MONOMIALS; m++) tangents[m] *= load(basis.legendre[m] + c);
      for (Index near = edges.begin; near < edges.end; near++) {
        const Bond bond(basis.vector[pass.near[near]]);
        const Motion motion(bond, vector[pass.near[near]]);
        Dual sum{-load(basis.bessel[near] + c),
                 -motion.stretch * load(basis.bessel_slope[near] + c)};
        bond.for_each_monomial([&](int m, float value, const float* gradient) {
          const Vec moment = load(basis.moments[atom] + m * CHANNELS + c);
          sum.value += value * moment;
          sum.tangent += value * tangents[m] + motion.of(gradient) * moment;
        });
        const auto envelope = envelope_at(basis, bond.length);
        store(tensor[near] + c,
              envelope.slope * motion.stretch * sum.value + envelope.value * sum.tangent);
      }
    });
  });
}
