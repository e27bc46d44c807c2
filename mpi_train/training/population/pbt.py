"""The rules of population-based training (Jaderberg et al., arXiv:1711.09846)."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

REPLACED_PART = 0.25
WIDEST_LR_RANGE = 8.0
# The paper's 1.2 would take 16 lucky replacements to mend a rate that is 20 times off.
LR_STEP = 2.0
LOSS_STEP = 1.25


class Replacement(NamedTuple):
    child: int
    parent: int
    lr_change: float
    loss_changes: tuple[float, float, float]  # of LABELS


def first_lr_factors(members: int, lr_range: float) -> list[float]:
    """Evenly spread in the logarithm, around 1."""
    widest = lr_range or min(WIDEST_LR_RANGE, 2 ** (members - 1))
    return np.geomspace(1 / widest, widest, members).tolist()


def choose_replacements(
    scores: Sequence[float], is_due: bool, spared: Collection[int], seed: Sequence[int]
) -> list[Replacement]:
    """Lower scores are better. Members with an infinite one have diverged, and always go."""
    random = np.random.RandomState(seed)
    ranking = sorted(range(len(scores)), key=scores.__getitem__)
    alive = [member for member in ranking if math.isfinite(scores[member])]
    count = max(1, int(REPLACED_PART * len(scores)))
    parents = alive[:count]
    children = ranking[len(alive) :]
    if is_due:
        worst_first = [member for member in alive[count:][::-1] if member not in spared]
        children += worst_first[: max(0, count - len(children))]

    def either_way(step: float) -> float:
        return step ** int(random.choice((-1, 1)))

    # The energy's weight stays, since only the ratios matter.
    return [
        Replacement(
            child,
            int(random.choice(parents)),
            either_way(LR_STEP),
            (1.0, either_way(LOSS_STEP), either_way(LOSS_STEP)),
        )
        for child in children
    ]
