// edges[near] += gate(weight x (three-body tensor * the centre atom's channel gate))
#pragma once
#include "activations.h"
#include "layers.h"

// Mirrored in `steps.py`.
struct ThreeBody {
  Matrix weight;          // [2 units, CHANNELS]
  Matrix tensor;          // [near edges, CHANNELS]
  Matrix channel_gate;    // [atoms, CHANNELS]
  Matrix branches;        // [near edges, 2 units], as in `GateRow`
  Matrix output_adjoint;  // [edges, units]
  Matrix input_adjoint;   // [near edges, CHANNELS], of the gated tensor
  Matrix curvature;       // [near edges, 2 units], of the branches
  Matrix gradient;        // [CHANNELS, 2 units]
};

inline Layer three_body_layer(const Pass& pass, const ThreeBody& step, Direction direction) {
  Scratch scratch = shared_scratch(pass);
  const Layer layer(scratch, step.weight.data, 2 * pass.units, CHANNELS, direction, FP32);
  layer.arrange(0, 1);
  return layer;
}

inline void gate_channels(const Pass& pass, const ThreeBody& step, Matrix gated, Index first,
                          Index rows) {
  for (Index row = 0; row < rows; row++) {
    const float* gate = step.channel_gate[pass.near_centre[first + row]];
    for (Index c = 0; c < CHANNELS; c += LANES)
      store(gated[row] + c, load(step.tensor[first + row] + c) * load(gate + c));
  }
}

// `output` may be `edges`.
extern "C" void three_body_forward(const Pass& pass, const ThreeBody& step, Matrix edges,
                                   Matrix output) {
  const Layer layer = three_body_layer(pass, step, TO_OUTPUTS);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units;
    Multiplier multiplier(part.scratch, units, FP32);
    const Matrix gated = part.scratch.take(TILE, CHANNELS);
    float* const spare = part.scratch.take_row(units);
    Index copied = part.edges.begin;
    auto copy_up_to = [&](Index end) {
      if (output.data != edges.data && copied < end)
        memcpy(output[copied], edges[copied], (end - copied) * edges.stride * sizeof(float));
      copied = end;
    };
    for (Index first = part.near_edges.begin; first < part.near_edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.near_edges.end - first);
      gate_channels(pass, step, gated, first, rows);
      multiplier.apply(layer, step.branches.from(first), gated, rows);
      for (Index near = first; near < first + rows; near++) {
        const Index edge = pass.near[near];
        copy_up_to(edge + 1);
        const auto gates = GateRow::in_forward_sweep(step.branches[near], units, spare);
        for (Index k = 0; k < units; k += LANES) add_to(output[edge] + k, gates.at(k).value());
      }
    }
    copy_up_to(part.edges.end);
  });
}

// Adds to `gate_result` [atoms, CHANNELS]. Only the adjoint sweep has a `tensor_result`.
template <bool REVERSE>
void three_body_backward(const Pass& pass, const ThreeBody& step, Matrix output,
                         Matrix tensor_result, Matrix gate_result) {
  const Layer layer = three_body_layer(pass, step, TO_INPUTS);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units;
    const Matrix gradient = part.scratch.take_zeros(CHANNELS, 2 * units);
    Multiplier multiplier(part.scratch, units, FP32);
    const Matrix branches = part.scratch.take(TILE, 2 * units);
    const Matrix gated = part.scratch.take(TILE, CHANNELS);
    float* const spare = part.scratch.take_row(units);
    for (Index first = part.near_edges.begin; first < part.near_edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.near_edges.end - first);
      for (Index row = 0, near = first; row < rows; row++, near++) {
        const GateRow gates(step.branches[near], units, spare);
        for (Index k = 0; k < units; k += LANES) {
          const auto gate = gates.at(k);
          const Vec given = load(output[pass.near[near]] + k);
          Vec a = given * gate.slope_for_a(), b = given * gate.slope_for_b();
          if (REVERSE) {
            a += load(step.curvature[near] + k);
            b += load(step.curvature[near] + units + k);
          }
          store(branches[row] + k, a);
          store(branches[row] + units + k, b);
        }
      }
      if (REVERSE) {
        gate_channels(pass, step, gated, first, rows);
        multiplier.add_outer(gradient, gated, CHANNELS, branches, 2 * units, rows);
      }
      const Matrix inputs = REVERSE ? gated : step.input_adjoint.from(first);
      multiplier.apply(layer, inputs, branches, rows);
      for (Index row = 0, near = first; row < rows; row++, near++)
        for (Index c = 0, atom = pass.near_centre[near]; c < CHANNELS; c += LANES) {
          const Vec input = load(inputs[row] + c);
          add_to(gate_result[atom] + c, input * load(step.tensor[near] + c));
          if (!REVERSE) store(tensor_result[near] + c, input * load(step.channel_gate[atom] + c));
        }
    }
  });
  if (REVERSE) add_gradients_of_parts(pass, step.gradient, CHANNELS, 2 * pass.units);
}

extern "C" void three_body_adjoint(const Pass& pass, const ThreeBody& step, Matrix tensor,
                                   Matrix channel_gate) {
  three_body_backward<false>(pass, step, step.output_adjoint, tensor, channel_gate);
}

extern "C" void three_body_reverse(const Pass& pass, const ThreeBody& step, Matrix edges,
                                   Matrix channel_gate) {
  three_body_backward<true>(pass, step, edges, {}, channel_gate);
}

// Updates `edges` in place, and adds to `gate_curvature` [atoms, CHANNELS].
extern "C" void three_body_tangent(const Pass& pass, const ThreeBody& step, Matrix edges,
                                   Matrix tensor, Matrix channel_gate, Matrix gate_curvature) {
  const Layer layer = three_body_layer(pass, step, TO_OUTPUTS);
  for_each_part(pass, [=](Part& part) {
    const Index units = pass.units;
    const Matrix gradient = part.scratch.take_zeros(CHANNELS, 2 * units);
    Multiplier multiplier(part.scratch, units, FP32);
    const Matrix branches = part.scratch.take(TILE, 2 * units);
    const Matrix gated = part.scratch.take(TILE, CHANNELS);
    float* const spare = part.scratch.take_row(units);
    for (Index first = part.near_edges.begin; first < part.near_edges.end; first += TILE) {
      const Index rows = smaller(TILE, part.near_edges.end - first);
      for (Index row = 0, near = first; row < rows; row++, near++)
        for (Index c = 0, atom = pass.near_centre[near]; c < CHANNELS; c += LANES) {
          const Dual values{load(step.tensor[near] + c), load(tensor[near] + c)};
          const Dual gate{load(step.channel_gate[atom] + c), load(channel_gate[atom] + c)};
          store(gated[row] + c, (values * gate).tangent);
          add_to(gate_curvature[atom] + c, load(step.input_adjoint[near] + c) * values.tangent);
        }
      multiplier.apply(layer, branches, gated, rows);
      for (Index row = 0, near = first; row < rows; row++, near++) {
        const GateRow gates(step.branches[near], units, spare);
        for (Index k = 0, edge = pass.near[near]; k < units; k += LANES) {
          const auto gate = gates.at(k, branches[row]);
          const Vec adjoint = load(step.output_adjoint[edge] + k);
          const Dual a = adjoint * gate.slope_for_a(), b = adjoint * gate.slope_for_b();
          add_to(edges[edge] + k, gate.value().tangent);
          store(branches[row] + k, a.value);
          store(branches[row] + units + k, b.value);
          store(step.curvature[near] + k, a.tangent);
          store(step.curvature[near] + units + k, b.tangent);
        }
      }
      multiplier.add_outer(gradient, gated, CHANNELS, branches, 2 * units, rows);
    }
  });
  add_gradients_of_parts(pass, step.gradient, CHANNELS, 2 * pass.units);
}
