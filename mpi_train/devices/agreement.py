"""Whether two runs of the same work on a card agree.

A card's atomic additions come in any order, so sound runs differ too. In 16 bits, that also flips
roundings. Each tensor is judged by its own size, so that a large one cannot hide a small one.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mpi_train.records import Floats

# Of the relative error, by the type of the products' operands. Rounding gives half or less.
TOLERANCES = {None: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
SMALLEST_SCALE = 1e-2  # in an output's unit, such as eV/Å
SMALLEST_CHANGE = 1e-3  # of a tensor; a finer difference is in its last bits
# Where terms cancel, as in a perfect crystal's forces, rounding is all that is left. Further
# eager runs then tell how large it is.
REPEATS, ROUNDING_MARGIN = 4, 5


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
