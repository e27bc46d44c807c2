"""New weights, scaled to the data so that every message is of order 1.

MatterSim's own give forces near 1e-3 eV/Å, from which a short run does not recover.
"""

import os

import numpy as np
import torch

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device, is_out_of_memory
from mpi_train.errors import InputError, RunError
from mpi_train.model.m3gnet.embedding import with_likeness
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.references.statistics import force_rms

SILU_GAIN = 1.7  # undoes the drop in RMS across a SiLU
MESSAGE_GAIN = 3.0  # a gated MLP gives values well below 1
SMALLEST_SCALE = 0.1  # eV, for data whose forces are all near zero
SMALLEST_BASIS_SIZE = 0.01  # for data with hardly any edges or triplets
FRAMES_MEASURED = 64
WEIGHTS_PER_BLOCK = 16  # times the square of the units
BYTES_PER_WEIGHT = 32  # in float64: the model, and the copies with which it is sent to the ranks


def new_model(shape: ModelShape, sample: Subset, seed: int) -> M3GNet:
    model = _empty_model(shape)
    radial_size, three_body_size, neighbours = _measure(model, sample)
    per_input = shape.units**-0.5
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
    with_forces = Subset(sample.dataset, sample.having("forces"))
    model.scale.fill_(max(force_rms(with_forces), SMALLEST_SCALE) if len(with_forces.rows) else 1.0)
    return model


def _empty_model(shape: ModelShape) -> M3GNet:
    weights = WEIGHTS_PER_BLOCK * shape.units**2 * shape.num_blocks
    # Linux grants more memory than it has, and then kills the process without a message.
    if BYTES_PER_WEIGHT * weights < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        try:
            return M3GNet(shape).double()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    raise InputError(
        f"--units {shape.units} and --num_blocks {shape.num_blocks} make about {weights:.1e} "
        "weights, which do not fit this host's memory. Lower them."
    )


def _measure(model: M3GNet, sample: Subset) -> tuple[float, float, float]:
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
