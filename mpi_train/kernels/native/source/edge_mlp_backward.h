// The adjoint and reverse sweeps of `edge_mlp.h`. The second is the first plus curvatures and
// weight gradients, and without the radial basis, which leads to no weight.
#pragma once
#include "edge_mlp.h"

// Mirrored in `steps.py`.
struct MlpBackward {
  Matrix output;                       // given: [edges or atoms, units]
  Matrix bypass;                       // given: [edges, units], from later readers; may be absent
  Matrix edges;                        // result: [edges, units]; may be `bypass`
  Matrix radial;                       // result of the adjoint sweep: [edges, RADIAL]
  Matrix from_centre, from_neighbour;  // results, zero at first: [atoms, 2 units]
  Matrix deferred;  // [edges, 2 units], rows for a neighbour that another thread owns
};

inline void add_deferred_rows(const Pass& pass, const MlpBackward& io) {
  for_each_part(pass, [=](Part& part) {
    for (Index edge = 0; edge < pass.edges; edge++)
      if (part.atoms.has(pass.neighbour[edge]) && !part.edges.has(edge))
        for (Index k = 0; k < 2 * pass.units; k += LANES)
          add_to(io.from_neighbour[pass.neighbour[edge]] + k, load(io.deferred[edge] + k));
  });
}

template <bool TO_ATOMS, bool REVERSE>
void mlp_backward(const Pass& pass, const EdgeMlp& mlp, const MlpBackward& io) {
  const MlpLayers layers(pass, mlp, TO_INPUTS, pass.rounding);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units, gradient_rows = REVERSE ? MlpGradient::rows(units) : 0;
    const MlpGradient gradient(part.scratch.take_zeros(gradient_rows, units), units);
    Multiplier multiplier(part.scratch, units, pass.rounding);
    const Matrix branches = part.scratch.take(TILE, 2 * units);
    const Matrix hidden = part.scratch.take(TILE, 2 * units);
    const Matrix activated = part.scratch.take(TILE, 2 * units);
    float* const spare = part.scratch.take_row(3 * units);
    for (Index first = part.edges.begin; first < part.edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.edges.end - first);
      for (Index row = 0, edge = first; row < rows; row++, edge++) {
        const Radial radial(mlp.radial[edge]);
        const float* output = io.output[TO_ATOMS ? pass.centre[edge] : edge];
        const GateRow gates(mlp.branches[edge], units, spare);
        const RadialRow<TO_ATOMS> decays(radial, mlp.radial_weight, units, spare + units);
        RadialSums radial_adjoint;
        for (Index k = 0; k < units; k += LANES) {
          const auto gate = gates.at(k);
          const auto decay = decays.at(k);
          const Vec given = load(output + k), gated = given * decay.value;
          const Vec projected = given * gate.value() * decay.slope;
          Vec a = gated * gate.slope_for_a(), b = gated * gate.slope_for_b();
          if (REVERSE) {
            a += load(mlp.curvature[edge] + k);
            b += load(mlp.curvature[edge] + units + k);
            add_to(gradient.bias[0] + k, a);
            add_to(gradient.bias[1] + k, b);
            radial.add_gradient(gradient.radial_weight, k, projected);
          } else {
            radial_adjoint.add(mlp.radial_weight, k, projected);
          }
          store(branches[row] + k, a);
          store(branches[row] + units + k, b);
        }
        if (!REVERSE) radial_adjoint.write(io.radial[edge]);
      }

      const Matrix pulled = !REVERSE && mlp.hidden_term.data ? mlp.hidden_term.from(first) : hidden;
      multiplier.prefetch(first, part.edges.end, mlp.hidden, REVERSE ? mlp.hidden_term : Matrix{});
      layers.apply_second(multiplier, pulled, branches, rows);
      for (Index row = 0, edge = first; row < rows; row++, edge++) {
        const bool owns_neighbour = part.atoms.has(pass.neighbour[edge]);
        float* centre = io.from_centre[pass.centre[edge]];
        float* neighbour = io.from_neighbour[pass.neighbour[edge]];
        const bool has_slope = !REVERSE && mlp.predicts_only;
        if (!has_slope) sigmoid_of_row(spare, mlp.hidden[edge], 2 * units);
        for (Index k = 0; k < 2 * units; k += LANES) {
          const Vec stored = load(mlp.hidden[edge] + k);
          const auto curve = has_slope ? Curve<Vec>{{}, stored} : silu(stored, load(spare + k));
          Vec result = load(pulled[row] + k) * curve.slope;
          if (REVERSE) {
            result += load(mlp.hidden_term[edge] + k);
            store(activated[row] + k, curve.value);
          }
          store(hidden[row] + k, result);
          add_to(centre + k, result);
          if (owns_neighbour) add_to(neighbour + k, result);
          else store(io.deferred[edge] + k, result);
        }
      }
      if (REVERSE && mlp.is_trained) {
        multiplier.prefetch(first, part.edges.end, mlp.edges, io.bypass);
        add_second_gradient(multiplier, gradient.second, branches, activated, units, rows);
        multiplier.add_outer(gradient.first, hidden, 2 * units, mlp.edges.from(first), units, rows);
      }
      multiplier.prefetch(first + TILE, part.edges.end, mlp.branches,
                          REVERSE ? mlp.curvature : Matrix{}, TO_ATOMS ? Matrix{} : io.output);
      multiplier.apply(layers.first, io.edges.from(first), hidden, rows, io.bypass.from(first));
    }
  });
  if (pass.parts > 1) add_deferred_rows(pass, io);
  if (REVERSE)
    add_gradients_of_parts(pass, mlp.gradient, MlpGradient::rows(pass.units), pass.units);
}

extern "C" void edge_mlp_adjoint(const Pass& pass, const EdgeMlp& mlp, const MlpBackward& io) {
  (mlp.to_atoms ? mlp_backward<true, false> : mlp_backward<false, false>)(pass, mlp, io);
}

extern "C" void edge_mlp_reverse(const Pass& pass, const EdgeMlp& mlp, const MlpBackward& io) {
  (mlp.to_atoms ? mlp_backward<true, true> : mlp_backward<false, true>)(pass, mlp, io);
}
