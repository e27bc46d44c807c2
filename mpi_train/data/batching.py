"""Joining structures into the tensors of one pass. Geometry is worked out in float64, here."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mpi_train.data.dataset import Dataset
from mpi_train.data.ladder import Arrays, Ladder, Sizes
from mpi_train.devices.device import Device
from mpi_train.records import GPA_PER_EV_A3, SIX_COMPONENTS, Floats, Integers
from mpi_train.tensors import Batch, Graphs, Targets

NO_LOSS = np.zeros(3)
FAR = 16.0  # eV/atom, eV/Å or GPa


class HostBatch(NamedTuple):
    """A Batch packed into two tensors, so that it reaches the device in two copies."""

    structures: Integers  # rows of the dataset
    indices: Tensor
    reals: Tensor
    index_shapes: dict[str, tuple[int, ...]]
    real_shapes: dict[str, tuple[int, ...]]
    is_on_ladder: bool = False

    def to(self, device: Device) -> Batch:
        packed = (self.indices, self.reals)
        return self.unpack(*(part.to(device.torch_device, non_blocking=True) for part in packed))

    def with_far_labels(self, loss_factor: float) -> "HostBatch":
        """For comparing two runs. Near a good fit, the loss would magnify their rounding."""
        moved = self._replace(reals=self.reals.clone())
        graphs, targets = moved.unpack(moved.indices, moved.reals)
        # One shift of all forces has no gradient, and opposite shifts of energies would cancel.
        signs = np.random.default_rng(0).choice([-1.0, 1.0], len(targets.values))
        signs[: len(graphs.inverse_volume)] = 1
        targets.values.add_(torch.from_numpy(FAR * signs))
        targets.coefficient.mul_(loss_factor)
        return moved

    def unpack(self, indices: Tensor, reals: Tensor) -> Batch:
        """Views of copies of the two tensors."""
        fields = {}
        for packed, shapes in ((indices, self.index_shapes), (reals, self.real_shapes)):
            parts = packed.split([math.prod(shape) for shape in shapes.values()])
            for (name, shape), part in zip(shapes.items(), parts, strict=True):
                fields[name] = part.view(shape)
        return Batch(
            Graphs(*(fields[name] for name in Graphs._fields)),
            Targets(*(fields[name] for name in Targets._fields)),
        )


@dataclass(frozen=True)
class Batcher:
    dataset: Dataset
    threebody_cutoff: float  # Å
    reference_energies: Floats  # [max_z + 1], eV
    device: Device
    dtype: torch.dtype
    ladder: Ladder | None = None

    def __call__(self, structures: Integers, coefficient: Floats = NO_LOSS) -> HostBatch:
        """`coefficient` is [LABELS]."""
        graphs = self._graphs(structures)
        if self.device.wants_fixed_shapes:
            graphs = padded(graphs, self.threebody_cutoff)
        on_ladder = self.ladder.padded(graphs) if self.ladder else None
        graphs = on_ladder or graphs
        arrays = graphs | self._targets(structures, graphs, coefficient)
        indices = {name: array for name, array in arrays.items() if array.dtype.kind in "iu"}
        reals = {name: array for name, array in arrays.items() if name not in indices}
        return HostBatch(
            structures,
            self._pack(indices, np.int64),
            self._pack(reals, np.float64 if self.dtype == torch.float64 else np.float32),
            {name: array.shape for name, array in indices.items()},
            {name: array.shape for name, array in reals.items()},
            on_ladder is not None,
        )

    def sizes_of(self, structures: Integers) -> Sizes:
        return Sizes.of(self._graphs(structures))

    def _pack(self, arrays: Arrays, dtype: type) -> Tensor:
        flat: NDArray[Any] = np.concatenate(
            [array.ravel() for array in arrays.values()], dtype=dtype
        )
        return self.device.host_tensor(flat)

    def _graphs(self, structures: Integers) -> Arrays:
        data = self.dataset
        atoms, edges = data.atoms_of(structures), data.edges_of(structures)
        atom_count, edge_count = data.atom_count[structures], data.edge_count[structures]
        centre = np.repeat(np.arange(len(atoms)), data.degree[atoms])
        neighbour = data.neighbour[edges] + np.repeat(atom_count.cumsum() - atom_count, edge_count)

        positions, cells = data.positions[atoms], data.cell[structures]
        vector = positions.take(neighbour, axis=0) - positions.take(centre, axis=0)
        shift = data.shift.take(edges, axis=0).astype(np.float64)
        for cell, end, count in zip(cells, edge_count.cumsum(), edge_count, strict=True):
            vector[end - count : end] += shift[end - count : end] @ cell
        near = np.flatnonzero(np.einsum("ij,ij->i", vector, vector) < self.threebody_cutoff**2)

        volume = np.abs(np.linalg.det(cells))
        return {
            "numbers": data.numbers[atoms],
            "structure": data.owners(structures),
            "centre": centre,
            "neighbour": neighbour,
            "near": near,
            "near_centre": centre[near],
            "vector": vector,
            "inverse_volume": np.divide(1, volume, out=np.zeros_like(volume), where=volume > 1e-9),
        }

    def _targets(self, structures: Integers, graphs: Arrays, coefficient: Floats) -> Arrays:
        data = self.dataset
        slots, atom_slots = len(graphs["inverse_volume"]), len(graphs["numbers"])
        atom_count = data.atom_count[structures]
        references = data.sum_by_element(structures, self.reference_energies)
        labels = (
            (data.energy[structures] - references) / atom_count,
            data.forces[data.atoms_of(structures)].ravel(),
            data.stress[structures].ravel() * GPA_PER_EV_A3,
        )
        units = (1 / atom_count, 1.0, GPA_PER_EV_A3)
        entries_per_structure = (1, 3 * atom_count, 9)
        starts = (0, slots, slots + 3 * atom_slots)

        has_label = data.has_label[structures]
        values, unit, weight, to_virial, factor = np.zeros((5, starts[2] + 9 * slots))
        present = np.zeros((3, len(values)))
        for kind, (start, label) in enumerate(zip(starts, labels, strict=True)):
            span, repeats = slice(start, start + len(label)), entries_per_structure[kind]
            present[kind, span] = np.repeat(has_label[:, kind], repeats)
            if kind == 1:
                present[kind, span] *= np.repeat(~data.masked[data.atoms_of(structures)], 3)
            weight[span] = np.repeat(data.weights[structures, kind], repeats)
            factor[span] = coefficient[kind] * present[kind, span]
            values[span] = label * present[kind, span]
            unit[span] = units[kind]
        per_gpa = np.abs(np.linalg.det(data.cell[structures])) / atom_count / GPA_PER_EV_A3
        to_virial[span].reshape(-1, 9)[:, SIX_COMPONENTS] = per_gpa[:, None] ** 2
        columns = (values, unit, weight, to_virial, present, factor)
        return dict(zip(Targets._fields, columns, strict=True))


def padded(graphs: Arrays, threebody_cutoff: float) -> Arrays:
    """Grown to one of a few sizes by atoms and edges of a spare structure, which has no labels."""
    atoms, edges, structures = (
        len(graphs[name]) for name in ("numbers", "centre", "inverse_volume")
    )
    # Near edges take the size of all edges, and atoms and structures grow in steps of four,
    # because every combination of sizes is compiled separately.
    edge_slots = _next_power(edges + 1, 2, smallest=1024)
    atom_slots = _next_power(atoms + 1, 4, smallest=256)
    fillers = {
        "numbers": (atom_slots, 1),
        "structure": (atom_slots, structures),
        "centre": (edge_slots, atoms),
        "neighbour": (edge_slots, atoms),
        "near": (edge_slots, edges),
        "near_centre": (edge_slots, atoms),
        # At this length the three-body envelope is 0, however often the edge is listed as near.
        "vector": (edge_slots, (threebody_cutoff, 0, 0)),
        "inverse_volume": (_next_power(structures + 1, 4, smallest=64), 0),
    }
    grown = {}
    for name, (size, filler) in fillers.items():
        array = graphs[name]
        grown[name] = np.full((size, *array.shape[1:]), filler, dtype=array.dtype)
        grown[name][: len(array)] = array
    return grown


def _next_power(count: int, base: int, smallest: int) -> int:
    size = smallest
    while size < count:
        size *= base
    return size
