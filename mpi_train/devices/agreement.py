"""Whether work on a device agrees with the CPU's, or with another run on the same card.

Each tensor is judged by its own size, so that a large one cannot hide a small one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.devices.device import Device
from mpi_train.devices.failures import TrialFailed, trying
from mpi_train.records import Floats

Results = Sequence[Tensor | Floats]

# Of the relative error between two runs on a card, by the type of the products' operands. Atomic
# additions come in any order, which in 16 bits also flips roundings. That gives half or less.
TOLERANCES = {None: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
SMALLEST_SCALE = 1e-2  # in an output's unit, such as eV/Å
SMALLEST_CHANGE = 1e-3  # of a tensor; a finer difference is in its last bits
# Where terms cancel, as in a perfect crystal's forces, rounding is all that is left. Further
# eager runs then tell how large it is.
REPEATS, ROUNDING_MARGIN = 4, 5


class Verdict(NamedTuple):
    """Of the result that is furthest beyond its tolerance, or nearest to it."""

    error: float  # relative
    tolerance: float
    failure: str = ""  # why there is no result

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # NaN is not

    def __str__(self) -> str:
        return f"{'ok' if self.passed else 'FAILED'} ({self.failure or f'{self.error:.0e}'})"


def against_cpu(
    device: Device,
    work: Callable[[], Results],
    expected: Results,
    tolerance: float | Sequence[float],
) -> Verdict:
    """Holds the results of `work` on `device` against the CPU's, by one tolerance or one each."""
    try:
        with trying(device):
            errors = [relative_error(*pair) for pair in zip(work(), expected, strict=True)]
    except TrialFailed as failure:
        return Verdict(math.inf, 0.0, str(failure))
    tolerances = np.broadcast_to(tolerance, len(errors))
    worst = np.argmax(errors / tolerances)  # a NaN, if there is one
    return Verdict(errors[worst], float(tolerances[worst]))


def relative_error(found: Tensor | Floats, expected: Tensor | Floats) -> float:
    found, expected = (torch.as_tensor(own).detach().cpu().double() for own in (found, expected))
    return float(_norm(found - expected) / _norm(expected))


def scales_of(results: Sequence[Tensor], before: Sequence[Tensor]) -> Floats:
    """[results]. They end with the changed tensors, which held `before`."""
    count = len(results) - len(before)
    scales = [_norm(own).clamp(min=SMALLEST_SCALE * own.numel() ** 0.5) for own in results[:count]]
    for now, then in zip(results[count:], before, strict=True):
        scales.append(_norm(now - then) + SMALLEST_CHANGE * _norm(now))
    return torch.stack(scales).cpu().numpy()


def disagreement(
    found: Sequence[Tensor],
    expected: Sequence[Tensor],
    scales: Floats,
    tolerance: float,
    run_again: Callable[[], Sequence[Tensor]],
) -> float | None:
    """The worst relative error that is too large. `run_again` is what gave `expected`."""
    errors, allowed = _distances(found, expected), tolerance * scales
    for _ in range(REPEATS):
        if not (errors <= allowed).all():
            allowed = np.fmax(allowed, ROUNDING_MARGIN * _distances(run_again(), expected))
    excessive = (errors / scales.astype(np.float64).clip(min=1e-30))[~(errors <= allowed)]
    return float(excessive.max()) if len(excessive) else None


def _distances(first: Sequence[Tensor], second: Sequence[Tensor]) -> Floats:
    norms = [_norm(a - b) for a, b in zip(first, second, strict=True)]
    return torch.stack(norms).cpu().numpy()


def _norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(values)
