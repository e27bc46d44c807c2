"""The forward sweep of `network.py`, step by step. The tape derives the other three from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mpi_train.kernels.linear import BranchLinear, ForkLinear, Halves, Linear, Lookup
from mpi_train.kernels.pointwise import Product, Sigmoid, Silu
from mpi_train.kernels.tape import Step, Tape, Value, Weight
from mpi_train.tensors import Graphs

Weights = dict[str, Weight]  # by the names of M3GNet's parameters


class MlpWeights(NamedTuple):
    first_weight: Weight
    second_weight: Weight
    second_bias: Weight
    radial_weight: Weight


class MlpInputs(NamedTuple):
    edges: Value  # [edges, units]
    radial: Value  # [edges, max_n]
    from_centre: Value  # the first layer's part that acts on h_i
    from_neighbour: Value


class Projections(NamedTuple):
    """What a block's layers make of each atom, in the form that the same stages take it."""

    gate: Value  # [atoms, channels]
    for_edges: tuple[Value, Value]  # from_centre and from_neighbour of the MLP that updates edges
    for_atoms: tuple[Value, Value]


class Features(NamedTuple):
    """What a block reads and hands on."""

    atoms: Value  # [atoms, units]
    edges: Value  # [edges, units]
    radial: Value  # [edges, max_n]
    three_body: Value  # [near edges, channels]


@dataclass(frozen=True)
class Sweep(ABC):
    """Records the network on a tape. A backend supplies the per-edge work, nearly all there is."""

    tape: Tape
    graphs: Graphs

    def network(self, weights: Weights, blocks: int, between_blocks: Step | None) -> Value:
        """The atoms' energies [atoms, 1] in eV, without any shift."""
        features = self.start(weights)
        for number in range(blocks):
            if number and between_blocks:
                features = features._replace(atoms=self.tape(between_blocks, features.atoms))
            features = self.block(weights, number, features)
        return self.energies(weights, features.atoms)

    def start(self, weights: Weights) -> Features:
        radial, three_body = self.basis()
        atoms = self.tape(Lookup(weights["embedding"], self.graphs.numbers))
        return Features(atoms, self.encode(radial, weights["edge_encoder"]), radial, three_body)

    def block(self, weights: Weights, number: int, features: Features) -> Features:
        atoms, edges, radial, three_body = features
        block = _within(weights, f"blocks.{number}.")
        gate, for_edges, for_atoms = self.project(atoms, block)
        edges = self.add_three_body(edges, three_body, gate, block["three_body_weight"])
        mlp = MlpWeights(**_within(block, "edge_update."))
        edges = self.update_edges(MlpInputs(edges, radial, *for_edges), mlp)
        mlp = MlpWeights(**_within(block, "atom_update."))
        atoms, edges = self.update_atoms(atoms, MlpInputs(edges, radial, *for_atoms), mlp)
        return Features(atoms, edges, radial, three_body)

    def energies(self, weights: Weights, atoms: Value) -> Value:
        scale = self.tape(Lookup(weights["scale"], self.graphs.numbers))
        return self.tape(Product(), scale, self.readout(atoms, _within(weights, "readout.")))

    def channel_gate(self, atoms: Value, block: Weights) -> Value:
        layer = Linear(block["channel_gate_weight"], block["channel_gate_bias"])
        return self.tape(Sigmoid(), self.tape(layer, atoms))

    def readout(self, atoms: Value, weights: Weights) -> Value:
        """[atoms, 1], before the elements' scales."""
        value, gate = self.tape.record(Halves(dim=0), self.readout_layers(atoms, weights, Silu))
        return self.tape(Product(), value, self.tape(Sigmoid(), gate))

    def readout_layers(self, atoms: Value, weights: Weights, silu: Callable[[], Step]) -> Value:
        """Both branches, [2 atoms, 1]."""
        hidden = self.tape(ForkLinear(weights["first_weight"], weights["first_bias"]), atoms)
        for layer in ("second", "last"):
            step = BranchLinear(weights[f"{layer}_weight"], weights[f"{layer}_bias"])
            hidden = self.tape(step, self.tape(silu(), hidden))
        return hidden

    @abstractmethod
    def basis(self) -> list[Value]:
        """The radial basis and the three-body tensor."""

    @abstractmethod
    def encode(self, radial: Value, weight: Weight) -> Value:
        """The first edges."""

    @abstractmethod
    def project(self, atoms: Value, block: Weights) -> Projections:
        """All of a block's layers that read the atoms."""

    @abstractmethod
    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        """The new edges."""

    @abstractmethod
    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        """The new edges."""

    @abstractmethod
    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        """The new atoms, and the edges for the next block."""


def _within(weights: Weights, prefix: str) -> Weights:
    return {
        name.removeprefix(prefix): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
