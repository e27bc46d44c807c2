// A gated MLP on each edge, times a radial decay, added to the edge or to its centre atom:
//
//   hidden   = first x edge + from_centre[i] + from_neighbour[j]
//   branches = second x silu(hidden) + bias, each half with its own half of `second`
//   update   = gate(branches) * decay
//
// The decay is radial_weight x radial basis for edges, and the SiLU of that for atoms.
// This file has the two sweeps that run forwards.
#pragma once
#include "activations.h"
#include "layers.h"

// Mirrored in `steps.py`.
struct EdgeMlp {
  Index to_atoms, is_trained;
  Index predicts_only;    // the adjoint sweep is the last
  Matrix first, second;   // [2 units, units]
  Matrix bias;            // [1, 2 units]
  Matrix radial_weight;   // [RADIAL, units]
  Matrix radial;          // [edges, RADIAL]
  Matrix edges;           // [edges, units], the input
  Matrix hidden;          // [edges, 2 units]; with `predicts_only`, the slope of its SiLU
  Matrix branches;        // [edges, 2 units], as in `GateRow`
  Matrix output_adjoint;  // [edges or atoms, units]
  Matrix hidden_term;     // [edges, 2 units]: silu(hidden)'s adjoint, then hidden's curvature
  Matrix curvature;       // [edges, 2 units], of the branches
  Matrix gradient;        // as in `MlpGradient`
};

// One matrix of width `units` holds the gradients of all four weights.
struct MlpGradient {
  Matrix first, second, bias, radial_weight;

  static Index rows(Index units) { return 4 * units + 2 + RADIAL; }

  MlpGradient(Matrix all, Index units)
      : first(all),
        second(all.from(2 * units)),
        bias(all.from(4 * units)),
        radial_weight(all.from(4 * units + 2)) {}
};

struct MlpLayers {
  Scratch scratch;
  Index units;
  Layer first, second_a, second_b;

  MlpLayers(const Pass& pass, const EdgeMlp& mlp, Direction direction, Rounding rounding)
      : scratch(shared_scratch(pass)),
        units(pass.units),
        first(scratch, mlp.first.data, 2 * units, units, direction, rounding),
        second_a(scratch, mlp.second[0], units, units, direction, rounding),
        second_b(scratch, mlp.second[units], units, units, direction, rounding) {
    arrange(pass, first, second_a, second_b);
  }

  void apply_second(Multiplier& multiplier, Matrix result, Matrix values, Index rows,
                    Matrix start = {}) const {
    multiplier.apply(second_a, result, values, rows, start);
    multiplier.apply(second_b, result.from(0, units), values.from(0, units), rows,
                     start.from(0, units));
  }
};

inline void add_second_gradient(Multiplier& multiplier, Matrix gradient, Matrix branches,
                                Matrix activated, Index units, Index rows) {
  for (Index half = 0; half < 2 * units; half += units)
    multiplier.add_outer(gradient.from(half), branches.from(0, half), units,
                         activated.from(0, half), units, rows);
}

// Always in fp32. Rounded weights would shift every energy the same way, and training would build
// the opposite shift into the model. This sweep has one of a training step's six products.
template <bool TO_ATOMS>
void mlp_forward(const Pass& pass, const EdgeMlp& mlp, Matrix from_centre, Matrix from_neighbour,
                 Matrix output) {
  const MlpLayers layers(pass, mlp, TO_OUTPUTS, FP32);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units;
    Multiplier multiplier(part.scratch, units, FP32);
    const Matrix activated = part.scratch.take(TILE, 2 * units);
    float* const spare = part.scratch.take_row(3 * units);
    for (Index first = part.edges.begin; first < part.edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.edges.end - first);
      multiplier.apply(layers.first, mlp.hidden.from(first), mlp.edges.from(first), rows);
      for (Index row = 0, edge = first; row < rows; row++, edge++) {
        const float* centre = from_centre[pass.centre[edge]];
        const float* neighbour = from_neighbour[pass.neighbour[edge]];
        float* hidden = mlp.hidden[edge];
        for (Index k = 0; k < 2 * units; k += LANES)
          add_to(hidden + k, load(centre + k) + load(neighbour + k));
        sigmoid_of_row(spare, hidden, 2 * units);
        for (Index k = 0; k < 2 * units; k += LANES) {
          const auto curve = silu(load(hidden + k), load(spare + k));
          store(activated[row] + k, curve.value);
          if (mlp.predicts_only) store(hidden + k, curve.slope);
        }
      }
      multiplier.prefetch(first + TILE, part.edges.end, mlp.edges);
      layers.apply_second(multiplier, mlp.branches.from(first), activated, rows, {mlp.bias[0], 0});
      for (Index edge = first; edge < first + rows; edge++) {
        const Radial radial(mlp.radial[edge]);
        const auto gates = GateRow::in_forward_sweep(mlp.branches[edge], units, spare);
        const RadialRow<TO_ATOMS> decays(radial, mlp.radial_weight, units, spare + units);
        float* target = output[TO_ATOMS ? pass.centre[edge] : edge];
        const float* before = TO_ATOMS ? target : mlp.edges[edge];
        for (Index k = 0; k < units; k += LANES)
          store(target + k, load(before + k) + gates.at(k).value() * decays.at(k).value);
      }
    }
  });
}

template <bool TO_ATOMS>
void mlp_tangent(const Pass& pass, const EdgeMlp& mlp, Matrix edges, Matrix radial_tangent,
                 Matrix from_centre, Matrix from_neighbour, Matrix output) {
  const MlpLayers layers(pass, mlp, TO_OUTPUTS, pass.rounding);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units;
    const MlpGradient gradient(part.scratch.take_zeros(MlpGradient::rows(units), units), units);
    Multiplier multiplier(part.scratch, units, pass.rounding);
    const Matrix activated = part.scratch.take(TILE, 2 * units);
    const Matrix adjoints = part.scratch.take(TILE, 2 * units);
    float* const spare = part.scratch.take_row(3 * units);
    for (Index first = part.edges.begin; first < part.edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.edges.end - first);
      multiplier.prefetch(first, part.edges.end, mlp.hidden, mlp.hidden_term);
      multiplier.apply(layers.first, activated, edges.from(first), rows);
      for (Index row = 0, edge = first; row < rows; row++, edge++) {
        const float* centre = from_centre[pass.centre[edge]];
        const float* neighbour = from_neighbour[pass.neighbour[edge]];
        sigmoid_of_row(spare, mlp.hidden[edge], 2 * units);
        for (Index k = 0; k < 2 * units; k += LANES) {
          const Vec tangent = load(activated[row] + k) + load(centre + k) + load(neighbour + k);
          const auto curve = silu(Dual{load(mlp.hidden[edge] + k), tangent}, load(spare + k));
          const Dual adjoint = load(mlp.hidden_term[edge] + k) * curve.slope;
          store(activated[row] + k, curve.value.tangent);
          store(adjoints[row] + k, adjoint.value);
          store(mlp.hidden_term[edge] + k, adjoint.tangent);
        }
      }
      multiplier.prefetch(first, part.edges.end, mlp.branches, mlp.curvature,
                          TO_ATOMS ? Matrix{} : mlp.output_adjoint);
      if (mlp.is_trained)
        multiplier.add_outer(gradient.first, adjoints, 2 * units, edges.from(first), units, rows);

      const Matrix branches = adjoints;  // tangents at first, each replaced by its adjoint
      layers.apply_second(multiplier, branches, activated, rows);
      for (Index row = 0, edge = first; row < rows; row++, edge++) {
        const Radial radial(mlp.radial[edge]), tangent(radial_tangent[edge]);
        const Index target = TO_ATOMS ? pass.centre[edge] : edge;
        const GateRow gates(mlp.branches[edge], units, spare);
        const RadialRow<TO_ATOMS> decays(radial, mlp.radial_weight, units, spare + units);
        for (Index k = 0; k < units; k += LANES) {
          const auto gate = gates.at(k, branches[row]);
          const auto decay = decays.at(k, tangent.times(mlp.radial_weight, k));
          const Vec given = load(mlp.output_adjoint[target] + k);
          const Dual gated = given * decay.value, decayed = given * gate.value();
          const Dual projected = TO_ATOMS ? decayed * decay.slope : decayed;
          const Dual a = gated * gate.slope_for_a(), b = gated * gate.slope_for_b();
          radial.add_gradient(gradient.radial_weight, k, tangent, projected);
          add_to(output[target] + k, (gate.value() * decay.value).tangent);
          store(branches[row] + k, a.value);
          store(branches[row] + units + k, b.value);
          store(mlp.curvature[edge] + k, a.tangent);
          store(mlp.curvature[edge] + units + k, b.tangent);
        }
      }
      multiplier.prefetch(first + TILE, part.edges.end, edges);
      if (mlp.is_trained)
        add_second_gradient(multiplier, gradient.second, branches, activated, units, rows);
    }
  });
  add_gradients_of_parts(pass, mlp.gradient, MlpGradient::rows(pass.units), pass.units);
}

// `output` is the new edges, which may be `mlp.edges`, or the atoms, which it adds to.
extern "C" void edge_mlp_forward(const Pass& pass, const EdgeMlp& mlp, Matrix from_centre,
                                 Matrix from_neighbour, Matrix output) {
  (mlp.to_atoms ? mlp_forward<true> : mlp_forward<false>)(pass, mlp, from_centre, from_neighbour,
                                                          output);
}

// Adds to `output`, which is `edges` or the atoms.
extern "C" void edge_mlp_tangent(const Pass& pass, const EdgeMlp& mlp, Matrix edges, Matrix radial,
                                 Matrix from_centre, Matrix from_neighbour, Matrix output) {
  (mlp.to_atoms ? mlp_tangent<true> : mlp_tangent<false>)(pass, mlp, edges, radial, from_centre,
                                                          from_neighbour, output);
}
