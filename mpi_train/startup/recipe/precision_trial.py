"""Whether mixed precision is fine enough for this model and data, by a comparison with fp32.

Training fits the predictions that it sees, so whatever rounding adds to them is taken off the
weights, and shows as an error once the saved model is evaluated in fp32.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.devices.failures import TrialFailed, trying
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.inference.evaluator import Evaluator

MOST_FRAMES = 16
MOST_EDGES = 20_000


class Deviation(NamedTuple):
    """Mean absolute differences from fp32."""

    energy: float  # eV/atom
    forces: float  # eV/Å

    def is_within(self, limit: "Deviation") -> bool:
        return bool(self.energy <= limit.energy and self.forces <= limit.forces)  # NaN is not

    def __str__(self) -> str:
        return f"{1e3 * self.energy:.2f} meV/atom and {1e3 * self.forces:.1f} meV/Å"


# These add under 5% to the errors of the closest fits, about 0.4 meV/atom and 15 meV/Å.
TOLERANCE = Deviation(energy=0.15e-3, forces=3e-3)


def precision_after_trial(
    offered: Precision, evaluator: Evaluator, train: Subset, config: TrainConfig
) -> Precision:
    """`offered`, unless it is only the device's default and proves too coarse.

    `evaluator` holds the starting model. With that and fixed frames, every rank of a kind of
    device finds the same by itself, and finds it again when the run is continued. On a card that
    holds only to rounding, so at the tolerance's edge they may choose differently, as hosts may.
    """
    if offered == FULL_PRECISION:
        return offered
    try:
        with trying(evaluator.micro_batches.device):
            found = deviation_of(offered, evaluator, trial_frames(train), config.backend)
        is_close = found.is_within(TOLERANCE)
        finding = f"differs from fp32 by {found}" + f" (allowed: {TOLERANCE})" * (not is_close)
    except TrialFailed as failure:  # such as an operator that the device lacks in 16 bits
        finding, is_close = f"fails ({failure})", False
    finding = f"With the starting model, {offered.name} {finding}"
    if is_close:
        logger.info(f"{finding}, so training steps use it")
    elif config.use_amp or config.amp_dtype:
        logger.warning(f"{finding}. The saved model may be off by as much; --no-use_amp avoids it.")
    else:
        logger.info(f"{finding}, so training uses fp32. --use_amp overrides that.")
        return FULL_PRECISION
    return offered


def trial_frames(train: Subset, most_edges: int = MOST_EDGES) -> Subset:
    rows = np.random.RandomState(0).permutation(train.rows)[:MOST_FRAMES]
    fitting = np.searchsorted(np.cumsum(train.dataset.edge_count[rows]), most_edges)
    return Subset(train.dataset, rows[: fitting + 1])


def deviation_of(
    precision: Precision, evaluator: Evaluator, frames: Subset, kernels: str
) -> Deviation:
    predictor = evaluator.model.predictor(evaluator.micro_batches.device, precision, kernels)
    exact = evaluator.predict(frames)
    found = replace(evaluator, predictor=predictor).predict(frames)
    per_atom = (found.energy - exact.energy) / frames.dataset.atom_count[frames.rows]
    return Deviation(np.abs(per_atom).mean(), np.abs(found.forces - exact.forces).mean())
