"""MatterSim's M3GNet, rearranged to do the same sums with less work.

A gated MLP is `g(x) * sigma(x)`. Its two branches are stacked on a leading axis of size 2, so that
one product serves both. `stock_checkpoint.py` maps these parameters to MatterSim's.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.model.m3gnet.basis import Basis, basis_constants
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.potential import Part, Role
from mpi_train.model.record import TrainingRecord
from mpi_train.records import Floats
from mpi_train.tensors import Graphs

ON_BASIS = ("edge_encoder", "radial_weight", "three_body_weight")
OTHER_PARTS: dict[str, Part] = {"readout": "readout", "scale": "scale", "shift_correction": "shift"}


def _parameter(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(size))


def _both_branches(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[2, rows, in] to [2, rows, out]."""
    # Not `baddbmm`, which Ascend refuses for a pass without edges.
    branches = zip(hidden, weight, bias, strict=True)
    return torch.stack([functional.linear(*branch) for branch in branches])


def _by_branch(joined: Tensor) -> Tensor:
    """[rows, 2 width] to [2, rows, width], as a view."""
    return joined.unflatten(1, (2, -1)).transpose(0, 1)


def _gate(branches: Tensor) -> Tensor:
    value, gate = branches.unbind(0)
    return functional.silu(value) * torch.sigmoid(gate)


class EdgeMLP(nn.Module):
    """The gated MLP of [h_i, h_j, e_ij], less the first layer's part that acts on the atoms."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.first_weight = _parameter(2, shape.units, shape.units)
        self.second_weight = _parameter(2, shape.units, shape.units)
        self.second_bias = _parameter(2, shape.units)
        self.radial_weight = _parameter(shape.units, shape.max_n)

    def forward(self, edges: Tensor, from_atoms: Tensor, precision: Precision) -> Tensor:
        rounded, multiply = precision.operand, precision.multiply
        first_weight = rounded(self.first_weight.flatten(0, 1))
        first = multiply(functional.linear, rounded(edges), first_weight)
        hidden = _by_branch(rounded(functional.silu(first + from_atoms)))
        second_weight, second_bias = rounded(self.second_weight), rounded(self.second_bias)
        return _gate(multiply(_both_branches, hidden, second_weight, second_bias))


class Block(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        units = shape.units
        self.channel_gate_weight = _parameter(shape.channels, units)
        self.channel_gate_bias = _parameter(shape.channels)
        self.three_body_weight = _parameter(2, units, shape.channels)
        # Both edge MLPs read the same atom features. Axes: MLP, branch, out, in.
        self.centre_weight = _parameter(2, 2, units, units)
        self.centre_bias = _parameter(2, 2, units)
        self.neighbour_weight = _parameter(2, 2, units, units)
        self.edge_update = EdgeMLP(shape)
        self.atom_update = EdgeMLP(shape)

    def forward(
        self,
        atoms: Tensor,  # [atoms, units]
        edges: Tensor,  # [edges, units]
        radial: Tensor,  # [edges, max_n]
        three_body: Tensor,  # [near edges, channels]
        graphs: Graphs,
        precision: Precision,
    ) -> tuple[Tensor, Tensor]:
        # Without a bias this update is 0 beyond the three-body cutoff, so those edges are skipped.
        edges = edges.index_add(0, graphs.near, self._three_body_update(atoms, three_body, graphs))
        for_edges, for_atoms = self._project_and_gather(atoms, graphs).chunk(2, dim=1)

        decay = functional.linear(radial, self.edge_update.radial_weight)
        edges = edges + self.edge_update(edges, for_edges, precision) * decay

        decay = functional.silu(functional.linear(radial, self.atom_update.radial_weight))
        messages = self.atom_update(edges, for_atoms, precision) * decay
        return atoms.index_add(0, graphs.centre, messages), edges

    def _three_body_update(self, atoms: Tensor, three_body: Tensor, graphs: Graphs) -> Tensor:
        gate = functional.linear(atoms, self.channel_gate_weight, self.channel_gate_bias)
        gated = three_body * torch.sigmoid(gate).index_select(0, graphs.near_centre)
        return _gate(_by_branch(functional.linear(gated, self.three_body_weight.flatten(0, 1))))

    def _project_and_gather(self, atoms: Tensor, graphs: Graphs) -> Tensor:
        """[edges, 4 units]. Atoms are far fewer than edges, so the product comes first."""
        centre = functional.linear(
            atoms, self.centre_weight.flatten(0, 2), self.centre_bias.flatten()
        )
        neighbour = functional.linear(atoms, self.neighbour_weight.flatten(0, 2))
        return centre.index_select(0, graphs.centre) + neighbour.index_select(0, graphs.neighbour)


class Readout(nn.Module):
    def __init__(self, units: int) -> None:
        super().__init__()
        self.first_weight = _parameter(2, units, units)
        self.first_bias = _parameter(2, units)
        self.second_weight = _parameter(2, units, units)
        self.second_bias = _parameter(2, units)
        self.last_weight = _parameter(2, 1, units)
        self.last_bias = _parameter(2, 1)

    def forward(self, atoms: Tensor) -> Tensor:
        """[atoms, units] to [atoms]."""
        first = functional.linear(atoms, self.first_weight.flatten(0, 1), self.first_bias.flatten())
        hidden = _by_branch(functional.silu(first))
        hidden = functional.silu(_both_branches(hidden, self.second_weight, self.second_bias))
        value, gate = _both_branches(hidden, self.last_weight, self.last_bias).squeeze(2).unbind(0)
        return value * torch.sigmoid(gate)


class Network(nn.Module):
    """A new one has zero weights: load a checkpoint into it, or initialise it."""

    def __init__(self, shape: ModelShape, constants: dict[str, Tensor] | None = None) -> None:
        super().__init__()
        self.shape = shape
        self.record = TrainingRecord()
        self.constants = constants or basis_constants(shape)
        self.basis = Basis(shape, self.constants)
        self.embedding = _parameter(shape.max_z + 1, shape.units)
        self.edge_encoder = _parameter(shape.units, shape.max_n)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.num_blocks))
        self.readout = Readout(shape.units)
        self.scale = nn.Parameter(torch.ones(shape.max_z + 1), requires_grad=False)  # eV
        # MatterSim's shift is the sum of these two.
        self.reference_energies: Floats = np.zeros(shape.max_z + 1)  # eV
        self.shift_correction = nn.Parameter(torch.zeros(shape.max_z + 1), requires_grad=False)

    def forward(
        self, vector: Tensor, graphs: Graphs, precision: Precision = FULL_PRECISION
    ) -> Tensor:
        """Energies [structures] in eV, less the reference energies, from edge vectors in Å."""
        atoms, edges, radial, three_body = self.first_features(vector, graphs)
        for block in self.blocks:
            atoms, edges = block(atoms, edges, radial, three_body, graphs, precision)
        return self.energy_from(self.atom_energies(atoms, graphs), graphs)

    def first_features(self, vector: Tensor, graphs: Graphs) -> tuple[Tensor, ...]:
        """The four inputs of the first block."""
        radial, three_body = self.basis(vector, graphs)
        atoms = self.embedding.index_select(0, graphs.numbers)
        edges = functional.silu(functional.linear(radial, self.edge_encoder))
        return atoms, edges, radial, three_body

    def atom_energies(self, atoms: Tensor, graphs: Graphs) -> Tensor:
        """[atoms] in eV, without any shift, from the last block's features."""
        return self.scale.index_select(0, graphs.numbers) * self.readout(atoms)

    def energy_from(
        self, per_atom: Tensor, graphs: Graphs, counted: Tensor | None = None
    ) -> Tensor:
        """Energies [structures] from the atoms' scaled outputs [atoms], times `counted` [atoms]."""
        per_atom = per_atom + self.shift_correction.index_select(0, graphs.numbers)
        per_atom = per_atom if counted is None else per_atom * counted
        return torch.zeros_like(graphs.inverse_volume).index_add(0, graphs.structure, per_atom)

    def roles(self) -> dict[str, Role]:
        """What lies outside the blocks counts with the nearest one."""
        roles, block = {}, 0
        for name, _ in self.named_parameters():
            module, *within = name.split(".")
            block = int(within[0]) if module == "blocks" else block
            roles[name] = Role(
                OTHER_PARTS.get(module, "body"),
                block,
                is_matrix=name.endswith("weight") or name == "edge_encoder",
                reads_basis=name.endswith(ON_BASIS),
                linear_row=0 if name.startswith("readout.last_") else None,  # 1 is the gate
            )
        return roles
