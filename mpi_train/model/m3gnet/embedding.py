"""First embeddings in which chemically similar elements are alike.

With unrelated random ones, a set of many elements teaches each only from its own few frames.
"""

import math

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from mpi_train.records import Floats

NOBLE_GASES = np.array([0, 2, 10, 18, 36, 54, 86, 118])
# Elements are unlike if they differ by this much: in covalent radius (Å), group and period.
UNLIKE = (0.375, 4.0, 2.5)
MOST_UNRELATED = 4  # so few elements learn faster the more they differ


def with_likeness(unrelated: Tensor, elements: int, generator: torch.Generator) -> Tensor:
    """[max_z + 1, units], of unit variance like `unrelated`, for data with so many elements."""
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
