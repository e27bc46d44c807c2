// The first edge features: silu(weight x radial basis).
#pragma once
#include "activations.h"

// Mirrored in `steps.py`.
struct Encoder {
  Matrix weight;          // [RADIAL, units]
  Matrix radial;          // [edges, RADIAL]
  Matrix output_adjoint;  // [edges, units]
  Matrix gradient;        // [RADIAL, units]
};

extern "C" void encoder_forward(const Pass& pass, const Encoder& step, Matrix edges) {
  for_each_part(pass, [=](Part& part) {
    float* const spare = part.scratch.take_row(2 * pass.units);
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const Radial radial(step.radial[edge]);
      const RadialRow<true> features(radial, step.weight, pass.units, spare);
      for (Index k = 0; k < pass.units; k += LANES) store(edges[edge] + k, features.at(k).value);
    }
  });
}

extern "C" void encoder_adjoint(const Pass& pass, const Encoder& step, Matrix radial_adjoint) {
  for_each_part(pass, [=](Part& part) {
    float* const spare = part.scratch.take_row(2 * pass.units);
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const Radial radial(step.radial[edge]);
      const RadialRow<true> features(radial, step.weight, pass.units, spare);
      RadialSums sums;
      for (Index k = 0; k < pass.units; k += LANES)
        sums.add(step.weight, k, load(step.output_adjoint[edge] + k) * features.at(k).slope);
      sums.write(radial_adjoint[edge]);
    }
  });
}

extern "C" void encoder_tangent(const Pass& pass, const Encoder& step, Matrix radial_tangent,
                                Matrix edges) {
  for_each_part(pass, [=](Part& part) {
    const Matrix gradient = part.scratch.take_zeros(RADIAL, pass.units);
    float* const spare = part.scratch.take_row(2 * pass.units);
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const Radial radial(step.radial[edge]), tangent(radial_tangent[edge]);
      const RadialRow<true> features(radial, step.weight, pass.units, spare);
      for (Index k = 0; k < pass.units; k += LANES) {
        const auto curve = features.at(k, tangent.times(step.weight, k));
        const Vec adjoint = load(step.output_adjoint[edge] + k);
        radial.add_gradient(gradient, k, tangent, adjoint * curve.slope);
        store(edges[edge] + k, curve.value.tangent);
      }
    }
  });
  add_gradients_of_parts(pass, step.gradient, RADIAL, pass.units);
}

extern "C" void encoder_reverse(const Pass& pass, const Encoder& step, Matrix edges) {
  for_each_part(pass, [=](Part& part) {
    const Matrix gradient = part.scratch.take_zeros(RADIAL, pass.units);
    float* const spare = part.scratch.take_row(2 * pass.units);
    for (Index edge = part.edges.begin; edge < part.edges.end; edge++) {
      const Radial radial(step.radial[edge]);
      const RadialRow<true> features(radial, step.weight, pass.units, spare);
      for (Index k = 0; k < pass.units; k += LANES)
        radial.add_gradient(gradient, k, load(edges[edge] + k) * features.at(k).slope);
    }
  });
  add_gradients_of_parts(pass, step.gradient, RADIAL, pass.units);
}
