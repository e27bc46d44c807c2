"""NEP4's energies, and their gradient by the edge vectors.

An atom's energy depends on its edges only through sums over them, its densities. Autograd
differentiates the energy by those, for each atom. The step from there to the edges is linear, and
is written out. So training differentiates nothing of an edge's size twice.
"""

from typing import NamedTuple

import numpy as np
import torch
from ase.data import atomic_numbers
from torch import Tensor, nn
from torch.nn import functional

from mpi_train.model.nep.basis import Harmonics, radial_basis, zbl_energy
from mpi_train.model.nep.edge_rows import EdgeRows, edge_rows
from mpi_train.model.nep.shape import NepShape
from mpi_train.model.potential import Role
from mpi_train.model.record import TrainingRecord
from mpi_train.tensors import Graphs

FIVE_BODY = 7 / 15  # times the square of the descriptor with l = 1


class Weights(NamedTuple):
    """As they act. An atom's energy is output · tanh(hidden @ (descriptors, 1)) + bias."""

    radial: Tensor  # [centre's type, neighbour's type, n, k]
    angular: Tensor  # likewise
    hidden: Tensor  # [types, units, descriptors + 1]
    output: Tensor  # [types, units], eV
    bias: Tensor  # [1], eV

    def of_types(self, types: Tensor) -> "Weights":
        radial, angular, hidden, output = (own.index_select(0, types) for own in self[:4])
        pairs = radial.index_select(1, types), angular.index_select(1, types)
        return Weights(*pairs, hidden, output, self.bias)


class Densities(NamedTuple):
    """With what their derivatives need."""

    weights: Weights  # of the types in `species`
    species: Tensor  # [types, atoms], 1 or 0
    pairs: EdgeRows
    near: EdgeRows
    radial: Tensor  # [atoms, types * k]: the sums of f_k over the neighbours of each type
    angular: Tensor  # [atoms, n, harmonics]: the sums of g_n Y_lm
    radial_slopes: Tensor  # [k, rows, width], of `pairs`
    curves: Tensor  # [rows, n, width], g_n of `near`
    slopes: Tensor  # likewise
    harmonics: Tensor  # [harmonics, rows, width]


class Gradient(NamedTuple):
    rows: EdgeRows
    values: Tensor  # [3, rows, width], eV/Å, of the centre's energy by the edge's vector


class Network(nn.Module):
    """The trained weights are in whitened coordinates, which `weights` folds in."""

    types: Tensor  # [types], atomic numbers
    scaler: Tensor  # [descriptors]; it only divides `hidden` in two for nep.txt
    radial_whitening: Tensor  # [k, k]
    angular_whitening: Tensor  # [k, k]
    whitening: Tensor  # [types, descriptors + 1, descriptors + 1]

    def __init__(self, shape: NepShape) -> None:
        super().__init__()
        numbers = tuple(atomic_numbers[symbol] for symbol in shape.types)
        self.shape = shape
        self.record = TrainingRecord(known_elements=tuple(sorted(numbers)), types=numbers)
        self.reference_energies = np.zeros(shape.max_z + 1)
        self.most_neighbours: tuple[int, ...] = (0, 0)  # within each cutoff, for GPUMD's lists
        types, inputs, units = len(shape.types), shape.descriptors + 1, shape.trained_units
        (radial_n, angular_n), (radial_k, angular_k) = shape.n_max, shape.basis_size
        self.radial = nn.Parameter(torch.zeros(types, types, radial_n + 1, radial_k + 1))
        self.angular = nn.Parameter(torch.zeros(types, types, angular_n + 1, angular_k + 1))
        self.hidden = nn.Parameter(torch.zeros(types, units, inputs))
        self.output = nn.Parameter(torch.zeros(types, units))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_buffer("types", torch.tensor(numbers).long(), persistent=False)
        self.register_buffer("scaler", torch.ones(shape.descriptors))
        self.register_buffer("radial_whitening", torch.eye(radial_k + 1))
        self.register_buffer("angular_whitening", torch.eye(angular_k + 1))
        self.register_buffer("whitening", torch.eye(inputs).repeat(types, 1, 1))
        self.double()
        self.harmonics = Harmonics(shape.l_max[0])

    def roles(self) -> dict[str, Role]:
        curves, readout = Role(is_matrix=True), Role("readout")
        hidden = Role("readout", is_matrix=True)
        return dict(zip(Weights._fields, (curves, curves, hidden, readout, readout), strict=True))

    @property
    def is_whitened(self) -> bool:
        """Not if it is as a nep.txt had it."""
        return bool(self.whitening[:, :-1, -1].any())

    def weights(self) -> Weights:
        curves = self.radial @ self.radial_whitening, self.angular @ self.angular_whitening
        return Weights(*curves, torch.bmm(self.hidden, self.whitening), self.output, self.bias)

    def densities(self, graphs: Graphs, is_on_host: bool) -> Densities:
        shape, weights, atoms = self.shape, self.weights(), len(graphs.numbers)
        species = (graphs.numbers == self.types.unsqueeze(1)).to(graphs.vector.dtype)
        if is_on_host and len(present := species.any(dim=1).nonzero()[:, 0]) < len(species):
            weights, species = weights.of_types(present), species[present]
        geometry = graphs.neighbour, graphs.vector.T, species, is_on_host

        pairs = edge_rows(graphs.centre, None, *geometry)
        basis, radial_slopes = radial_basis(pairs.length, shape.cutoff, shape.basis_size[0])
        radial = torch.bmm(pairs.species.transpose(0, 1), basis.permute(1, 2, 0)).flatten(1)

        near = edge_rows(graphs.near_centre, graphs.near, *geometry)
        both = torch.stack(
            radial_basis(near.length, shape.threebody_cutoff, shape.basis_size[1]), 2
        )
        by_type = (near.species[:, None, :, None] * both).flatten(3).flatten(0, 1)
        own_type = species.argmax(dim=0).index_select(0, near.centre)
        coefficients = _by_centre(weights.angular).index_select(0, own_type)
        products = torch.bmm(coefficients, by_type.transpose(0, 1))
        curves, slopes = products.unflatten(2, (2, -1)).unbind(2)
        harmonics = self.harmonics(near.direction)
        angular = torch.bmm(curves, harmonics.permute(1, 2, 0))

        sums = pairs.by_atom(radial, atoms), near.by_atom(angular, atoms)
        return Densities(
            weights, species, pairs, near, *sums, radial_slopes, curves, slopes, harmonics
        )

    def descriptors(self, found: Densities) -> Tensor:
        """[atoms, descriptors], in the order of nep.txt but not scaled."""
        density, tables = found.angular, self.harmonics
        blocks = [density.square() @ tables.by_degree]
        if self.shape.l_max[1]:
            blocks.append((density @ tables.on_sphere).pow(3).sum(dim=2, keepdim=True))
        if self.shape.l_max[2]:
            blocks.append(FIVE_BODY * blocks[0][:, :, :1].square())
        radial = _of_own_type(_by_centre(found.weights.radial), found.radial, found.species)
        return torch.cat([radial, torch.cat(blocks, dim=2).mT.flatten(1)], dim=1)

    def energies_and_gradients(
        self, graphs: Graphs, is_on_host: bool
    ) -> tuple[Tensor, list[Gradient]]:
        """Of the atoms, in eV without the references. They train unless autograd is off."""
        is_training, found = torch.is_grad_enabled(), self.densities(graphs, is_on_host)
        weights, species, pairs, near = found[:4]
        densities = found.radial.requires_grad_(), found.angular.requires_grad_()
        with torch.enable_grad():
            inputs = functional.pad(self.descriptors(found), (0, 1), value=1.0)
            hidden = _of_own_type(weights.hidden, inputs, species).tanh()
            energies = (hidden * (species.T @ weights.output)).sum(dim=1) + weights.bias
            by_radial, by_angular = torch.autograd.grad(
                energies, densities, torch.ones_like(energies), create_graph=is_training
            )
        energies = energies if is_training else energies.detach()

        by_radial = by_radial.index_select(0, pairs.centre).unflatten(1, (len(species), -1))
        by_type = torch.bmm(by_radial, found.radial_slopes.transpose(0, 1))
        radial = (by_type * pairs.species.transpose(0, 1)).sum(dim=1) * pairs.direction

        adjoint = (by_angular @ self.harmonics.gradient).index_select(0, near.centre)
        adjoint = adjoint.unflatten(2, (4, -1))  # [rows, n, 1 + 3, harmonics]
        by_curve = torch.bmm(adjoint.flatten(1, 2), found.harmonics.transpose(0, 1))
        by_length, by_direction = by_curve.unflatten(1, (-1, 4)).split([1, 3], dim=2)
        along = (by_length.squeeze(2) * found.slopes).sum(dim=1)
        across = (by_direction * found.curves.unsqueeze(2)).sum(dim=1).transpose(0, 1) / near.length
        if self.shape.zbl and not (is_on_host and (near.length >= self.shape.zbl).all()):
            repulsion, slope = self._repulsion(graphs.numbers, near)
            energies, along = energies + repulsion, along + slope
        angular = across + (along - (across * near.direction).sum(dim=0)) * near.direction
        return energies, [Gradient(pairs, radial), Gradient(near, angular)]

    def _repulsion(self, numbers: Tensor, near: EdgeRows) -> tuple[Tensor, Tensor]:
        """Each atom's half of ZBL in eV, and its slope [rows, width]."""
        charges, length = numbers.to(near.length.dtype), near.length.detach().requires_grad_()
        first = charges.index_select(0, near.centre).unsqueeze(1)
        second = charges.index_select(0, near.neighbour).view_as(length)
        with torch.enable_grad():
            pairs = zbl_energy(length, first, second, self.shape.zbl_inner, self.shape.zbl)
        halves = near.species.sum(dim=0) / 2
        (slope,) = torch.autograd.grad(pairs, length, halves)
        return near.by_atom((pairs.detach() * halves).sum(dim=1), len(numbers)), slope


def _by_centre(coefficients: Tensor) -> Tensor:
    """[types, types, n, k] as [centre's type, n, neighbour's type * k]."""
    return coefficients.transpose(1, 2).flatten(2)


def _of_own_type(matrices: Tensor, inputs: Tensor, species: Tensor) -> Tensor:
    """[atoms, outputs]: each atom's inputs times its type's [outputs, inputs]."""
    products = functional.linear(inputs, matrices.flatten(0, 1))
    if len(species) == 1:
        return products
    return (products.unflatten(1, (len(species), -1)) * species.T.unsqueeze(2)).sum(dim=1)
