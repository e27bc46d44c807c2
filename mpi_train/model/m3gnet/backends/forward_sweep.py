"""The forward sweep of `network.py`, step by step. The tape derives the other three from it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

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


class EdgeStages(Protocol):
    """Records the per-edge work on a tape. That is nearly all of the arithmetic."""

    def basis(self) -> list[Value]:
        """The radial basis and the three-body tensor."""

    def encode(self, radial: Value, weight: Weight) -> Value:
        """The first edges."""

    def project(self, atoms: Value, block: Weights) -> Projections:
        """All of a block's layers that read the atoms."""

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        """The new edges."""

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        """The new edges."""

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        """The new atoms, and the edges for the next block."""

    def readout(self, atoms: Value, weights: Weights) -> Value:
        """[atoms, 1], before the elements' scales."""


class Features(NamedTuple):
    """What a block reads and hands on."""

    atoms: Value  # [atoms, units]
    edges: Value  # [edges, units]
    radial: Value  # [edges, max_n]
    three_body: Value  # [near edges, channels]


def record_network(
    tape: Tape,
    stages: EdgeStages,
    weights: Weights,
    graphs: Graphs,
    num_blocks: int,
    between_blocks: Step | None = None,  # on the atoms
) -> Value:
    """The atoms' energies [atoms, 1] in eV, without any shift."""
    features = record_start(tape, stages, weights, graphs)
    for number in range(num_blocks):
        if number and between_blocks:
            features = features._replace(atoms=tape(between_blocks, features.atoms))
        features = record_block(tape, stages, weights, number, features)
    return record_energies(tape, stages, weights, graphs, features.atoms)


def record_start(tape: Tape, stages: EdgeStages, weights: Weights, graphs: Graphs) -> Features:
    radial, three_body = stages.basis()
    atoms = tape(Lookup(weights["embedding"], graphs.numbers))
    return Features(atoms, stages.encode(radial, weights["edge_encoder"]), radial, three_body)


def record_block(
    tape: Tape, stages: EdgeStages, weights: Weights, number: int, features: Features
) -> Features:
    atoms, edges, radial, three_body = features
    block = _within(weights, f"blocks.{number}.")
    gate, for_edges, for_atoms = stages.project(atoms, block)
    edges = stages.add_three_body(edges, three_body, gate, block["three_body_weight"])
    mlp = MlpWeights(**_within(block, "edge_update."))
    edges = stages.update_edges(MlpInputs(edges, radial, *for_edges), mlp)
    mlp = MlpWeights(**_within(block, "atom_update."))
    atoms, edges = stages.update_atoms(atoms, MlpInputs(edges, radial, *for_atoms), mlp)
    return Features(atoms, edges, radial, three_body)


def record_energies(
    tape: Tape, stages: EdgeStages, weights: Weights, graphs: Graphs, atoms: Value
) -> Value:
    scale = tape(Lookup(weights["scale"], graphs.numbers))
    return tape(Product(), scale, stages.readout(atoms, _within(weights, "readout.")))


def record_gate(tape: Tape, atoms: Value, block: Weights) -> Value:
    gate = tape(Linear(block["channel_gate_weight"], block["channel_gate_bias"]), atoms)
    return tape(Sigmoid(), gate)


def record_readout(tape: Tape, atoms: Value, weights: Weights) -> Value:
    value, gate = tape.record(Halves(dim=0), record_readout_layers(tape, atoms, weights, Silu))
    return tape(Product(), value, tape(Sigmoid(), gate))


def record_readout_layers(
    tape: Tape, atoms: Value, weights: Weights, silu: Callable[[], Step]
) -> Value:
    """Both branches, [2 atoms, 1]."""
    hidden = tape(ForkLinear(weights["first_weight"], weights["first_bias"]), atoms)
    for layer in ("second", "last"):
        step = BranchLinear(weights[f"{layer}_weight"], weights[f"{layer}_bias"])
        hidden = tape(step, tape(silu(), hidden))
    return hidden


def _within(weights: Weights, prefix: str) -> Weights:
    return {
        name.removeprefix(prefix): weight
        for name, weight in weights.items()
        if name.startswith(prefix)
    }
