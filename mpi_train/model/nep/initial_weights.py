"""What a NEP takes from its training data before the first step: cutoffs, coordinates, weights."""

import dataclasses
import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from mpi_train.config.nep import LIMITS
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.data.domains import Domain
from mpi_train.data.shards import CPU_MICRO_BATCH_EDGES, cost_of, split_into_micro_batches
from mpi_train.devices.device import Device
from mpi_train.model.nep.basis import radial_basis
from mpi_train.model.nep.network import Network
from mpi_train.model.nep.shape import NepShape
from mpi_train.records import Floats, Integers
from mpi_train.tensors import Graphs

ANGULAR_NEIGHBOURS = 30  # of a mean atom, within the default angular cutoff
LONGEST_ZBL = 2.5  # Å
# Dynamics may be denser than the data, and a molecule's model may serve a liquid.
NEIGHBOUR_MARGIN, LOWEST_DENSITY, MOST_NEIGHBOURS = 1.5, 0.12, 819  # the second in atoms per Å³
# Full whitening would magnify directions that hold only noise, and which move as the curves train.
BASIS_DAMPING, DESCRIPTOR_DAMPING = 0.03, 0.3
PRIOR_ATOMS = 20  # a rare type's statistics are mixed with those of so many atoms of any type
HIDDEN_SIZE, OUTPUT_SIZE = 0.5, 0.1  # of a neuron's input, and of an atom's energy in eV
RATTLE = 0.1  # Å, of each edge's components; the change that it makes is the least spread
CURVE_NOISE = 0.5  # tells the neighbours' types apart


def with_default_cutoffs(shape: NepShape, sample: Subset, given: Collection[str]) -> NepShape:
    """The angular cutoff and ZBL's, unless they are among the `given` options."""
    lengths = np.sort(np.concatenate([own for _, own in _edges(sample)]))
    angular, zbl = shape.threebody_cutoff, shape.zbl
    wanted = ANGULAR_NEIGHBOURS * sample.dataset.atom_count[sample.rows].sum()
    if "threebody_cutoff" not in given and wanted < len(lengths):
        angular = min(max(math.ceil(2 * lengths[wanted]) / 2, LIMITS["cutoff"][0][0]), angular)
    if "zbl" not in given:  # it begins where the data ends, so the network need not cancel it
        shortest = lengths.min(initial=LONGEST_ZBL)
        zbl = max(round(float(shortest), 1), LIMITS["zbl"][0][0])
    return dataclasses.replace(shape, threebody_cutoff=float(angular), zbl=zbl, zbl_inner=zbl / 2)


def neighbours_to_allow(shape: NepShape, train: Subset, sample: Subset) -> list[int]:
    """Within each cutoff. GPUMD's lists have a fixed length, and it does not check them."""
    data, rows = train
    densest = rows[np.maximum.reduceat(data.degree, data.atom_start[:-1])[rows].argmax()]
    frames, counts = _edges(Subset(data, np.append(sample.rows, densest))), []
    for cutoff in (shape.cutoff, shape.threebody_cutoff):
        found = max(np.bincount(centre[own < cutoff]).max(initial=0) for centre, own in frames)
        least = LOWEST_DENSITY * 4 / 3 * math.pi * cutoff**3
        counts.append(min(math.ceil(max(NEIGHBOUR_MARGIN * found, least)), MOST_NEIGHBOURS))
    return counts


@torch.no_grad()
def draw_weights(network: Network, sample: Subset, seed: int) -> None:
    """Only the neurons follow `seed`. A committee's members must share their whitening."""

    def normal(random: np.random.RandomState, like: Tensor, size: float) -> Tensor:
        return torch.from_numpy(random.normal(0, size / math.sqrt(like.shape[-1]), like.shape))

    fixed, random = np.random.RandomState(0), np.random.RandomState([seed, 9])
    _whiten_curves(network, sample)
    for curves in (network.radial, network.angular):
        # The smoothest functions first. The basis's principal axes give a third more error.
        noise = CURVE_NOISE * (len(curves) > 1) + 0.05 * (curves.shape[2] > curves.shape[3])
        curves.copy_(torch.eye(*curves.shape[2:]) + normal(fixed, curves, noise))
    network.scaler.copy_(_whiten_descriptors(network, sample))
    network.hidden.copy_(normal(random, network.hidden, HIDDEN_SIZE))
    network.hidden[:, :, -1] = torch.from_numpy(random.normal(0, HIDDEN_SIZE, network.output.shape))
    network.output.copy_(normal(random, network.output, OUTPUT_SIZE))


@torch.no_grad()
def whiten(network: Network, sample: Subset) -> None:
    """Takes the model of a nep.txt to the coordinates of a new one. Its predictions stay."""
    before = network.weights()
    _whiten_curves(network, sample)
    network.radial.copy_(before.radial @ network.radial_whitening.inverse())
    network.angular.copy_(before.angular @ network.angular_whitening.inverse())
    network.scaler.masked_fill_(network.scaler == 0, 1.0)  # the writer divides by it
    _whiten_descriptors(network, sample)
    network.hidden.copy_(before.hidden @ network.whitening.inverse())


def _whiten_curves(network: Network, sample: Subset) -> None:
    """Orthonormal combinations of the basis, in its order, over the data's range of lengths."""
    shape = network.shape
    shortest = min(own.min(initial=shape.threebody_cutoff / 2) for _, own in _edges(sample))
    for whitening, cutoff in (
        (network.radial_whitening, shape.cutoff),
        (network.angular_whitening, shape.threebody_cutoff),
    ):
        lengths = torch.linspace(max(shortest, 0.1), cutoff, 200, dtype=torch.float64)
        basis = radial_basis(lengths, cutoff, len(whitening) - 1)[0]
        overlap = basis @ basis.T / len(lengths)
        overlap.diagonal().add_(BASIS_DAMPING * torch.linalg.eigvalsh(overlap)[-1])
        whitening.copy_(torch.linalg.cholesky(overlap).inverse())


def _whiten_descriptors(network: Network, sample: Subset) -> Tensor:
    """Centres and decorrelates each type's. Returns a scaler, of the kind that GPUMD chooses."""
    (data, rows), cpu = sample, Device()
    batcher = Batcher(
        data, network.shape.threebody_cutoff, network.reference_energies, cpu, torch.float64
    )
    parts = split_into_micro_batches(rows, cost_of(*sample), 4 * CPU_MICRO_BATCH_EDGES)
    graphs, random = [batcher(part).to(cpu).graphs for part in parts], np.random.RandomState(0)

    def descriptors(own: Graphs, rattle: float) -> Tensor:
        moved = own.vector + torch.from_numpy(random.normal(0, rattle, own.vector.shape))
        return network.descriptors(network.densities(own._replace(vector=moved), True))

    values, moved = (torch.cat([descriptors(g, size) for g in graphs]) for size in (0, RATTLE))
    numbers = torch.cat([own.numbers for own in graphs])
    # In perfect or cold crystals, descriptors hardly vary. In dynamics they will.
    floor = (moved - values).square().mean(dim=0).sqrt() + 1e-6
    for number, whitening in zip(network.types, network.whitening, strict=True):
        weights = (numbers == number) + PRIOR_ATOMS / len(numbers)
        mean = weights.to(values) @ values / weights.sum()
        covariance = torch.cov(values.T, aweights=weights.to(values), correction=0)
        scale = 1 / covariance.diagonal().clamp(min=0).sqrt().maximum(floor)
        spreads, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
        whitening[:-1, :-1] = axes * (spreads + DESCRIPTOR_DAMPING).rsqrt() @ axes.T * scale
        whitening[:-1, -1] = -whitening[:-1, :-1] @ mean
    return 1 / (values.amax(dim=0) - values.amin(dim=0) + floor)


def _edges(frames: Subset) -> list[tuple[Integers, Floats]]:
    """Of each frame: their centres, and their lengths in Å."""
    domains = (Domain.whole(frames.dataset, row) for row in frames.rows)
    return [(own.centre, np.linalg.norm(own.vector, axis=1)) for own in domains]
