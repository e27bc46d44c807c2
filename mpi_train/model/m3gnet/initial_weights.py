"""New weights, scaled to the data so that every message is of order 1.

MatterSim's own give forces near 1e-3 eV/Å, from which a short run does not recover.
"""

import math

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.errors import RunError
from mpi_train.model.m3gnet.network import Network
from mpi_train.records import Floats

SILU_GAIN = 1.7  # undoes the drop in RMS across a SiLU
MESSAGE_GAIN = 3.0  # a gated MLP gives values well below 1
SMALLEST_SCALE = 0.1  # eV, for data whose forces are all near zero
SMALLEST_BASIS_SIZE = 0.01  # for data with hardly any edges or triplets
FRAMES_MEASURED = 64
NOBLE_GASES = np.array([0, 2, 10, 18, 36, 54, 86, 118])
# Elements are unlike if they differ by this much: in covalent radius (Å), group and period.
UNLIKE = (0.375, 4.0, 2.5)
MOST_UNRELATED = 4  # so few elements learn faster the more they differ


def draw_weights(model: Network, sample: Subset, seed: int) -> None:
    radial_size, three_body_size, neighbours = _measure(model, sample)
    per_input = model.shape.units**-0.5
    spreads = {
        "embedding": 1.0,
        "edge_encoder": 1 / radial_size,
        "channel_gate_weight": per_input,
        "three_body_weight": 1 / three_body_size,
        # These three are one layer, with 3 * units inputs.
        "centre_weight": per_input / 3**0.5,
        "neighbour_weight": per_input / 3**0.5,
        "update.first_weight": per_input / 3**0.5,
        "second_weight": SILU_GAIN * per_input,
        "edge_update.radial_weight": 1 / radial_size,
        # An atom's messages are much alike, so their sum grows with their number, not its root.
        "atom_update.radial_weight": min(1, MESSAGE_GAIN / neighbours) / radial_size,
        "readout.first_weight": per_input,
        "readout.last_weight": per_input,
    }
    generator = torch.Generator().manual_seed(seed)
    for name, values in model.state_dict().items():
        for ending, spread in spreads.items():
            if name.endswith(ending):
                values.normal_(0, spread, generator=generator)
    embedding = model.embedding.detach()
    embedding.copy_(with_likeness(embedding, len(sample.elements()), generator))
    forces = sample.dataset.forces[sample.dataset.atoms_of(sample.having("forces"))]
    scale = np.sqrt(np.square(forces).mean(axis=1).mean()) if len(forces) else 1.0
    model.scale.fill_(max(float(scale), SMALLEST_SCALE))


def _measure(model: Network, sample: Subset) -> tuple[float, float, float]:
    """The RMS lengths of an edge's radial and three-body values, and the neighbours of an atom."""
    data, cpu = sample.dataset, Device()
    rows = sample.rows[:: -(-len(sample.rows) // FRAMES_MEASURED)]
    batcher = Batcher(
        data, model.shape.threebody_cutoff, model.reference_energies, cpu, torch.float64
    )
    squares, counts = np.zeros(2), np.zeros(2)
    for structure in rows[:, None]:
        try:
            graphs = batcher(structure).to(cpu).graphs
            values = model.basis(graphs.vector, graphs)
            squares += [part.square().sum().item() for part in values]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            row = int(structure[0])
            raise RunError(
                f"{data.origin(row)}: with {data.atom_count[row]:,} atoms and "
                f"{data.edge_count[row]:,} edges, this structure alone does not fit the memory of "
                "the host. Remove it, or use a host with more memory."
            ) from None
        counts += [len(part) for part in values]
    radial, three_body = np.maximum(np.sqrt(squares / np.maximum(counts, 1)), SMALLEST_BASIS_SIZE)
    return radial, three_body, max(1.0, counts[0] / data.atom_count[rows].sum())


def with_likeness(unrelated: Tensor, elements: int, generator: torch.Generator) -> Tensor:
    """Embeddings [max_z + 1, units] of unit variance, in which similar elements are alike.

    With `unrelated` ones, a set of many `elements` teaches each only from its own few frames.
    """
    own_part = min(1.0, MOST_UNRELATED / elements)
    places = torch.from_numpy(_places(len(unrelated)) / UNLIKE)
    # Random waves over the table, whose products approach a Gaussian of the elements' distance.
    units = unrelated.shape[1]
    waves = torch.randn(len(UNLIKE), units, generator=generator, dtype=torch.float64)
    phases = math.tau * torch.rand(units, generator=generator, dtype=torch.float64)
    shared = math.sqrt(2) * torch.cos(places @ waves + phases)
    return math.sqrt(own_part) * unrelated + math.sqrt(1 - own_part) * shared


def _places(count: int) -> Floats:
    """[count, 3]: covalent radius in Å, group and period, by atomic number."""
    numbers = np.arange(count).clip(1, NOBLE_GASES[-1])
    period = np.searchsorted(NOBLE_GASES, numbers)
    from_left, from_right = numbers - NOBLE_GASES[period - 1], NOBLE_GASES[period] - numbers
    group = np.where(from_left <= 2, from_left, np.maximum(18 - from_right, 3))  # f-block: 3
    group[numbers == 1], group[numbers == 2] = 15, 18  # hydrogen bonds as a non-metal
    return np.column_stack([covalent_radii[numbers], group, period])
