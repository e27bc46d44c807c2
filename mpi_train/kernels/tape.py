"""The gradient of a loss on energies and forces, in four sweeps over a list of steps.

Let E be the sum of the atoms' energies E_i, and g = dE/dr its gradient with respect to the edge
vectors, from which forces and stress follow. The loss hands back c_i = dL/dE_i and v = dL/dg.
With those held fixed, L has the same weight gradient as the scalar

    S = sum of c_i E_i  +  v . g

whose second term is the derivative of E along v. For a step y = f(x, w) with Jacobian J = dy/dx:

1. forward    y = f(x, w)
2. adjoint    x' = J^T y', where a prime is dE/d(that value). It ends in g.
3. tangent    dy = J dx, starting from dr = v. As v . g = y' . J dx + (what bypasses the step),
              and J depends on x and w, the step also owes S two derivatives of y' . J dx: the one
              for w goes to the weight's gradient now, and the one for x is kept as `curvature`.
4. reverse    x* = J^T y* + curvature, where a star is dS/d(that value), starting from c.
              The weight's gradient gains (dy/dw)^T y*.

A matrix product has no curvature and costs six products: one a sweep, and y'^T dx and y*^T x for
its weight. Autograd does as many, but several times the pointwise work, and keeps more in memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Tensors = tuple[Tensor, ...]


@dataclass
class Weight:
    value: Tensor
    is_trained: bool
    gradient: Tensor | None = None  # of S; the numbers of `value` in its order, in any shape


class Step:
    """One use of an operation. It keeps from each sweep what its later sweeps need.

    `forward` and `tangent` take a tensor for each input and return one for each output; `adjoint`
    and `reverse` do the opposite. They get None for an output that nothing used, and `reverse`
    may return None for an input whose `leads_to_weights` is false.
    """

    weights: tuple[Weight, ...] = ()
    leads_to_weights: tuple[bool, ...] = ()  # for each input; set by the tape

    forward: Callable[..., Tensors]
    adjoint: Callable[..., Tensors]
    tangent: Callable[..., Tensors]
    reverse: Callable[..., tuple[Tensor | None, ...]]


@dataclass(frozen=True, eq=False)
class Slot:
    """Stands for a value in the later sweeps, without keeping it in memory."""

    shape: torch.Size
    dtype: torch.dtype
    moves: bool  # depends on the edge vectors
    leads_to_weights: bool  # depends on a trained weight


class Value(NamedTuple):
    tensor: Tensor
    slot: Slot


class Entry(NamedTuple):
    step: Step
    inputs: list[Slot]
    outputs: list[Slot]


class Tape:
    """Each sweep runs once, in order. Without `train`, the adjoint sweep is the last."""

    def __init__(self, vector: Tensor, train: bool) -> None:
        self.train = train
        self.entries: list[Entry] = []
        self._cotangents: dict[Slot, Tensor] | None = None  # once the reverse sweep has begun
        self.when_done: Callable[[], None] = lambda: None  # called after the last sweep
        self.vector = self.input(vector)

    @staticmethod
    def input(tensor: Tensor) -> Value:
        """A value from outside the tape that depends on the edge vectors."""
        return Value(tensor, Slot(tensor.shape, tensor.dtype, True, False))

    def record(self, step: Step, *inputs: Value) -> list[Value]:
        slots = [value.slot for value in inputs]
        step.leads_to_weights = tuple(slot.leads_to_weights for slot in slots)
        moves = any(slot.moves for slot in slots)
        trained = any(step.leads_to_weights) or any(weight.is_trained for weight in step.weights)
        outputs = [
            Value(tensor, Slot(tensor.shape, tensor.dtype, moves, trained))
            for tensor in step.forward(*(value.tensor for value in inputs))
        ]
        self.entries.append(Entry(step, slots, [value.slot for value in outputs]))
        return outputs

    def __call__(self, step: Step, *inputs: Value) -> Value:
        """Records a step that has one output."""
        (output,) = self.record(step, *inputs)
        return output

    def adjoint(self, energies: Value, counted: Tensor | None = None) -> Tensor:
        """g, [edges, 3]. `energies` is the last step's output, and `counted` [atoms] is 1 or 0."""
        start = torch.ones_like(energies.tensor) if counted is None else counted.unsqueeze(1)
        return self.pull_back({energies.slot: start})[self.vector.slot]

    def pull_back(self, adjoints: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        """The adjoint sweep. It turns the adjoints of some outputs into those of the inputs."""
        entries = self.entries.copy() if self.train else self.entries
        while entries:
            step, inputs, outputs = entries.pop()
            if outputs[0].moves:
                results = step.adjoint(*(adjoints.pop(slot, None) for slot in outputs))
                for slot, result in zip(inputs, results, strict=True):
                    if slot.moves:
                        _accumulate(adjoints, slot, result)
        if not self.train:
            self.when_done()
        return adjoints

    def _tangent(self, direction: Tensor) -> None:
        """`direction` is v, [edges, 3]."""
        last_reader = {slot: entry.step for entry in self.entries for slot in entry.inputs}
        tangents = {self.vector.slot: direction}
        for step, inputs, outputs in self.entries:
            if outputs[0].moves:
                given = [
                    tangents[slot]
                    if slot.moves
                    else direction.new_zeros(slot.shape, dtype=slot.dtype)
                    for slot in inputs
                ]
                tangents.update(zip(outputs, step.tangent(*given), strict=True))
                for slot in inputs:
                    if last_reader[slot] is step:
                        tangents.pop(slot, None)

    def complete(self, weights: list[Weight], energy_cotangent: Tensor, direction: Tensor) -> None:
        """Runs the last two sweeps, from c and v, as far as the gradients of `weights` need."""
        if self._cotangents is None:
            self._tangent(direction)
            self._cotangents = {self.entries[-1].outputs[0]: energy_cotangent}
        cotangents, wanted = self._cotangents, set(map(id, weights))
        users = (
            n for n, entry in enumerate(self.entries) if wanted & set(map(id, entry.step.weights))
        )
        first_user = next(users, len(self.entries))
        while len(self.entries) > first_user:
            step, inputs, outputs = self.entries.pop()
            if outputs[0].leads_to_weights:
                results = step.reverse(*(cotangents.pop(slot, None) for slot in outputs))
                for slot, result in zip(inputs, results, strict=True):
                    if result is not None and slot.leads_to_weights:
                        _accumulate(cotangents, slot, result)
        if self.entries and not any(entry.step.weights for entry in self.entries):
            self.entries.clear()
            self.when_done()


def _accumulate(sums: dict[Slot, Tensor], slot: Slot, term: Tensor) -> None:
    # Not in place: a step may have kept the earlier term, or passed it to another input too.
    sums[slot] = sums[slot] + term if slot in sums else term
