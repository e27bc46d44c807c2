"""Predicting a small structure on one rank as a captured graph, for dynamics."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from mpi_train.data.batching import Arrays
from mpi_train.data.domains import Domain
from mpi_train.data.ladder import Ladder
from mpi_train.devices.capture import GraphCapture, Work
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.devices.failures import using
from mpi_train.inference.domain_results import DomainResult
from mpi_train.kernels.tape import Tensors
from mpi_train.model.potential import Layers
from mpi_train.tensors import Graphs


def graph_fields(domain: Domain, threebody_cutoff: float) -> Arrays:
    """Those of Graphs, for one structure whose stress is worked out on the host."""
    squares = np.einsum("ij,ij->i", domain.vector, domain.vector)
    near = np.flatnonzero(squares < threebody_cutoff**2)
    atoms = domain.numbers, np.zeros(len(domain.ids), np.int64)
    edges = domain.centre, domain.neighbour, near, domain.centre.take(near), domain.vector
    return dict(zip(Graphs._fields, (*atoms, *edges, np.zeros(1)), strict=True))


class CapturedDomains:
    def __init__(self, layers: Layers, dtype: torch.dtype, device: Device, ladder: Ladder) -> None:
        self.device, self.ladder, self.capture = device, ladder, GraphCapture(device)
        self._work = Work(None, partial(_sweep, layers))
        self._real = np.float64 if dtype == torch.float64 else np.float32

    def __call__(self, domain: Domain, limit: int) -> DomainResult | None:
        """Without any shift. None if `domain`, which has no ghosts, must go the usual way."""
        edges, largest = len(domain.centre), min(limit, self.ladder.most_edges)
        if not (self.capture.is_on and 0 < edges + domain.own <= largest):
            return None
        try:
            with using(self.device):
                found = self.capture.run(self._work, self._padded(domain))
                energies, gradient = (part.cpu().numpy() for part in found)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self.capture.stop("the memory ran out")
            return None
        own = energies[: domain.own, 0].astype(np.float64)
        return DomainResult(domain, own, gradient[:edges].astype(domain.vector.dtype))

    def _padded(self, domain: Domain) -> list[Tensor]:
        """The fields of Graphs, on the host."""
        fields = graph_fields(domain, self.ladder.threebody_cutoff)
        padded = self.ladder.padded(fields) or fields
        return [
            self.device.host_tensor(own.astype(self._real if own.dtype.kind == "f" else np.int64))
            for own in map(padded.__getitem__, Graphs._fields)
        ]


def _sweep(layers: Layers, *fields: Tensor) -> list[Tensor]:
    """The atoms' energies [atoms, 1], and their sum's gradient by the edge vectors."""
    graphs, runs = Graphs(*fields), []
    values: Tensors = (graphs.vector,)
    for number in range(layers.depth):
        runs.append(layers.run(number, graphs, values))
        values = runs[-1].outputs
    energies = values[0].clone()
    values = (torch.ones_like(energies),)
    while runs:
        values = runs.pop().pull_back(values)
    return [energies, values[0]]
