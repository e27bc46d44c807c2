"""A copy of a model for MatterSim, which sums energies in float32.

There, 256 atoms of -5,000 eV each have a total that is good to 0.1 eV only.
"""

import dataclasses
from typing import Any

import numpy as np
import torch
from ase.data import chemical_symbols

from mpi_train.model.m3gnet.stock_files import RECORD, SHIFT, record_from

LARGE = 50.0  # eV. With this, float32 resolves the total of 256 atoms to 1 meV.
SUBTRACTED = "subtracted_energies"


def with_small_references(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    """None if they are small already. SUBTRACTED has what each atom's energy now lacks, in eV."""
    references = checkpoint["model"][SHIFT].numpy()
    large = np.where(np.abs(references) > LARGE, references, 0)
    if not large.any():
        return None
    record = dataclasses.replace(record_from(checkpoint, "the model"), fitted_compositions=())
    return checkpoint | {
        "model": checkpoint["model"] | {SHIFT: torch.from_numpy(references - large)},
        RECORD: record.as_plain_values(),
        SUBTRACTED: {chemical_symbols[z]: float(large[z]) for z in np.flatnonzero(large)},
    }
