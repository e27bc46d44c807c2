"""Predicting a domain of any size within a bound on the memory, alone or with other ranks.

A layer needs an atom's own edges, and only the features of its neighbours. So the domain is cut
into pieces, all pieces go through one layer before any goes through the next, and in between the
ranks exchange their ghosts' features. The adjoints take the same way back. With several pieces,
only each layer's inputs are kept, and the layer is computed again for its adjoint.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.option import setting
from mpi_train.console import logger
from mpi_train.data.batching import padded
from mpi_train.data.domains import Domain, compact_groups
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.devices.failures import using
from mpi_train.errors import RunError
from mpi_train.inference.captured_domains import CapturedDomains, graph_fields
from mpi_train.inference.domain_results import DomainResult
from mpi_train.inference.micro_batches import ladder_for
from mpi_train.kernels.tape import Tensors
from mpi_train.model.potential import LayerRun, Potential, dtype_of, parameters_of
from mpi_train.records import Integers
from mpi_train.tensors import Graphs, Predictor

T = TypeVar("T")
CPU_BYTES = 1.5e9  # for the layers of one piece
USABLE_MEMORY = 0.6  # of a card's, for the same
STORED_MEMORY = 0.3  # of a card's, for the layers' inputs. More than that is kept on the host.
RETRIES = 6


class Halo(Protocol):
    """The other ranks of a structure. Every method is collective."""

    sent: Integers  # the own rows that are their ghosts; a row may occur more than once

    def each(self, work: Callable[[], T]) -> T:
        """This rank's result. If `work` fails on any rank, all raise the same error."""

    def to_ghosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """[sent, width] to [ghosts, width]."""

    def from_ghosts(self, values: NDArray[Any]) -> NDArray[Any]:
        """[ghosts, width] to [sent, width]."""


class OutOfMemory(RunError):
    """On some rank. All ranks raise it, so that all can try again."""


def piece_limit(model: Potential, predictor: Predictor, device: Device) -> int:
    """The edges and atoms that can go through all layers at once."""
    free = device.free_memory()
    budget = CPU_BYTES if free is None else USABLE_MEMORY * free
    per_edge = model.values_in_prediction(predictor) * dtype_of(model).itemsize
    return max(1, int(budget / (per_edge * (2 if device.wants_fixed_shapes else 1))))


def predictor_on(device: Device, model: Potential, options: HardwareOptions) -> Predictor:
    """Moves `model` to the device, and checks the kernels there."""
    dtype = getattr(torch, options.dtype)
    model.to(dtype).to(device.torch_device)  # in this order: float64 must not reach an NPU
    return model.predictor(device, kernels=options.backend)


@dataclass
class Piece:
    graphs: Graphs
    rows: Tensor  # [atoms], of the domain
    is_own: Tensor  # [atoms, 1], 1 or 0
    edges: Integers | slice  # of the domain
    edge_count: int
    runs: list[LayerRun] = field(default_factory=list)  # by layer, where they are kept
    stored: list[Tensors] = field(default_factory=list)  # the layers' outputs, less the atoms
    adjoints: Tensors = ()  # of the latest outputs, less the atoms


class DomainPredictor:
    """`model` is on `device` already, and keeps its weights while this is in use."""

    def __init__(
        self, model: Potential, predictor: Predictor, device: Device, limit: int | None = None
    ) -> None:
        self.model, self.device, self.cutoff = model, device, model.shape.cutoff
        self.predictor, self.layers = predictor, model.layers(predictor)
        self.limit = limit or piece_limit(model, predictor, device)  # edges and atoms per piece
        self.free_memory = device.free_memory()
        self.captured: CapturedDomains | None = None
        trained = (shift.detach().cpu().numpy() for shift in parameters_of(model, "shift"))
        self._shifts = model.reference_energies + sum(trained)  # eV, by atomic number
        self.like = torch.empty(0, dtype=dtype_of(model), device=device.torch_device)

    def __call__(self, domain: Domain, halo: Halo | None = None) -> DomainResult:
        """Collective among the ranks of `halo`, which a domain with ghosts needs."""
        for retry in reversed(range(RETRIES + 1)):
            try:
                found = (
                    self.captured(domain, self.limit) if self.captured and halo is None else None
                )
                result = found or Sweeps(self, domain, halo).run()
                break
            except OutOfMemory:
                if not retry:
                    raise
            # Only here, outside the handler, has the traceback let go of the failed tensors.
            self.device.release_memory()
            self.limit = max(1, min(self.limit, len(domain.centre) + domain.own or self.limit) // 2)
            smaller = setting("micro_batch_edges", self.limit)
            logger.warning(f"Out of memory. Going on with {smaller}.")
        result.energies[:] += self._shifts[domain.numbers[: domain.own]]
        return result


def domain_predictor_on(
    device: Device, model: Potential, options: HardwareOptions
) -> DomainPredictor:
    """Moves `model` to the device."""
    predictor = predictor_on(device, model, options)
    by_domain = DomainPredictor(model, predictor, device, options.micro_batch_edges)
    if ladder := ladder_for(device, model, options):
        by_domain.captured = CapturedDomains(by_domain.layers, dtype_of(model), device, ladder)
    return by_domain


class Sweeps:
    """One prediction. Its tables are [rows, width]: the atoms' features, or their adjoints."""

    def __init__(self, owner: DomainPredictor, domain: Domain, halo: Halo | None) -> None:
        self.layers, self.device, self.domain, self.halo = owner.layers, owner.device, domain, halo
        self.threebody_cutoff, self.like = owner.model.shape.threebody_cutoff, owner.like
        self.real = np.float64 if self.like.dtype == torch.float64 else np.float32
        self.count = math.ceil((len(domain.centre) + domain.own) / owner.limit)
        self.pieces: list[Piece] = []
        self.in_transit: NDArray[Any] = np.zeros(0)  # rows to send, and then those received
        stored = len(domain.centre) * self.layers.width * (self.layers.depth - 1)
        fits = stored * self.like.dtype.itemsize <= STORED_MEMORY * (owner.free_memory or math.inf)
        self.store = self.like.device if fits else torch.device("cpu")

    def run(self) -> DomainResult:
        """All that can fail is inside `_each`, so that no rank is left waiting in an exchange."""
        self._each(self._cut)
        tables: list[Tensor | None] = [None]
        for number in range(self.layers.depth - 1):
            tables.append(self._each(partial(self._forward, number, tables[-1])))
            if self.halo is not None:
                self.in_transit = self.halo.to_ghosts(self.in_transit)
        adjoint = None
        for number in reversed(range(self.layers.depth)):
            adjoint = self._each(partial(self._backward, number, tables.pop(), adjoint))
            if self.halo is not None and number:
                self.in_transit = self.halo.from_ghosts(self.in_transit)
        return self._each(self._result)

    def _each(self, work: Callable[[], T]) -> T:
        def guarded() -> T:
            try:
                with using(self.device):
                    return work()
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            self.pieces = []
            raise OutOfMemory(
                f"{self.domain.own:,} atoms with {len(self.domain.centre):,} edges do not fit the "
                f"memory of the {self.device.kind}, even piece by piece. Use more ranks, or a "
                "smaller model."
            )

        return guarded() if self.halo is None else self.halo.each(guarded)

    def _cut(self) -> None:
        domain = self.domain
        if self.count == 1:
            self.pieces = [self._piece(domain, np.arange(len(domain.ids)), slice(None))]
        elif self.count:
            degree = np.bincount(domain.centre, minlength=domain.own)
            for atoms in filter(len, compact_groups(domain.positions, degree + 1, self.count)):
                part, edges = domain.part(atoms, degree)
                self.pieces.append(self._piece(part, part.ids, edges))
        self.energies = self.like.new_zeros(len(domain.ids), 1)

    def _piece(self, part: Domain, rows: Integers, edges: Integers | slice) -> Piece:
        cutoff = self.threebody_cutoff
        arrays = graph_fields(part, cutoff)
        if self.device.wants_fixed_shapes:
            arrays = padded(arrays, cutoff)
            rows = np.pad(rows, (0, len(arrays["numbers"]) - len(rows)))
        is_own = self._on_device(np.where(np.arange(len(rows)) < part.own, 1.0, 0.0)[:, None])
        graphs = Graphs(**{name: self._on_device(array) for name, array in arrays.items()})
        return Piece(graphs, self._on_device(rows), is_own, edges, len(part.centre))

    def _on_device(self, array: NDArray[Any]) -> Tensor:
        converted = array.astype(self.real if array.dtype.kind == "f" else np.int64, copy=False)
        return self.device.host_tensor(converted).to(self.like.device, non_blocking=True)

    def _run(self, number: int, piece: Piece, table: Tensor | None, rest: Tensors) -> LayerRun:
        if table is None:
            return self.layers.run(number, piece.graphs, (piece.graphs.vector,))
        rest = tuple(tensor.to(table.device) for tensor in rest)
        return self.layers.run(number, piece.graphs, (table.index_select(0, piece.rows), *rest))

    def _forward(self, number: int, table: Tensor | None) -> Tensor:
        self._fill_ghosts(table)
        result = self.like.new_zeros(len(self.domain.ids), self.layers.width)
        for piece in self.pieces:
            atoms = self._through_layer(number, piece, table)
            result.index_add_(0, piece.rows, atoms * piece.is_own)
            self.device.mark_step()
        if self.halo is not None:
            self._send(result.index_select(0, self._on_device(self.halo.sent)))
        return result

    def _through_layer(self, number: int, piece: Piece, table: Tensor | None) -> Tensor:
        """The piece's new atoms."""
        rest = piece.stored[-1] if number else ()
        if self.count == 1:
            piece.runs.append(run := self._run(number, piece, table, rest))
            piece.stored.append(run.outputs[1:])
            return run.outputs[0]
        # The layer may overwrite its edges, so it gets a copy, which then holds the new ones.
        edges = self._new_edges(piece)
        run = self._run(number, piece, table, (edges.copy_(rest[0]), *rest[1:]) if number else ())
        basis = rest[1:] if number else (tensor.to(self.store) for tensor in run.outputs[2:])
        piece.stored.append((edges.copy_(run.outputs[1]), *basis))
        run.discard()
        return run.outputs[0]

    def _new_edges(self, piece: Piece) -> Tensor:
        size = (len(piece.graphs.centre), self.layers.width)
        if self.store.type != "cpu":
            return self.like.new_empty(size)
        return torch.from_numpy(np.empty(size, self.real))  # NumPy asks for huge pages

    def _backward(self, number: int, table: Tensor | None, adjoint: Tensor | None) -> Tensor:
        """From the adjoint of this layer's atoms, which the last does not have, to its input's."""
        if adjoint is None:
            self._fill_ghosts(table)
        elif self.halo is not None:
            adjoint.index_add_(0, self._on_device(self.halo.sent), self._received())
        result = self.like.new_zeros(len(self.domain.ids) if number else 0, self.layers.width)
        for piece in self.pieces:
            rest = piece.stored.pop() if number else ()
            is_kept = len(piece.runs) > number
            run = piece.runs.pop() if is_kept else self._run(number, piece, table, rest)
            if adjoint is None:
                self.energies.index_add_(0, piece.rows, run.outputs[0] * piece.is_own)
                found = run.pull_back((piece.is_own,))
            else:
                of_atoms = adjoint.index_select(0, piece.rows) * piece.is_own
                found = run.pull_back((of_atoms, *(t.to(result.device) for t in piece.adjoints)))
            if number:
                result.index_add_(0, piece.rows, found[0])
                found = found[1:]
            if number and self.count > 1:  # the edges' adjoint takes the place of the edges
                found = (rest[0].copy_(found[0]), *(t.to(self.store) for t in found[1:]))
            piece.adjoints = found
            self.device.mark_step()
        if self.halo is not None and number:
            self._send(result[self.domain.own :])
        return result

    def _send(self, rows: Tensor) -> None:
        """The columns of zeros stay behind, since another kind of processor has other ones."""
        self.in_transit = rows.cpu().numpy()[:, : self.layers.units]

    def _received(self) -> Tensor:
        margin = self.layers.width - self.layers.units
        return functional.pad(self._on_device(self.in_transit), (0, margin))

    def _fill_ghosts(self, table: Tensor | None) -> None:
        if self.halo is not None and table is not None:
            table[self.domain.own :] = self._received()

    def _result(self) -> DomainResult:
        gradient = np.empty_like(self.domain.vector)
        for piece in self.pieces:
            gradient[piece.edges] = piece.adjoints[0].cpu().numpy()[: piece.edge_count]
        energies = self.energies.cpu().numpy()[: self.domain.own, 0].astype(np.float64)
        return DomainResult(self.domain, energies, gradient)
