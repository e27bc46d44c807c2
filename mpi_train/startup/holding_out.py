"""Drawing validation frames that stand for every file, config_type and element."""

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.dataset import Subset
from mpi_train.errors import InputError
from mpi_train.records import Flags, Integers

# Of a run that holds frames out by itself.
HELD_OUT_PART, MOST_HELD_OUT = 0.1, 100


def count_for(fraction: float, frames: int) -> int:
    """How many frames --valid_fraction holds out."""
    count = max(1, round(fraction * frames))
    if count >= frames:
        raise InputError(
            f"--valid_fraction {fraction} leaves none of the {frames} frames to train on."
        )
    return count


def usual_count(frames: int) -> int:
    """None of a handful, where one frame would be missed more than it could tell."""
    return min(round(HELD_OUT_PART * frames), MOST_HELD_OUT)


def is_small(training_frames: int) -> bool:
    """Whether the set that these were left of has given up its full HELD_OUT_PART."""
    return training_frames < MOST_HELD_OUT / HELD_OUT_PART - MOST_HELD_OUT


def hold_out(subset: Subset, count: int, seed: int) -> Integers:
    """The sorted rows of up to `count` frames. The others still have every group.

    First each group gets a frame, the large groups first. The rest are shared by the groups' sizes.
    """
    # RandomState, unlike Generator, gives the same order in every version of NumPy.
    order = np.random.RandomState(seed).permutation(subset.rows)
    data = subset.dataset
    has_element = np.zeros((len(order), len(chemical_symbols)), bool)
    has_element[data.owners(order), data.numbers[data.atoms_of(order)]] = True
    has_element = has_element[:, has_element.any(axis=0)]
    files, types = (_numbered(own[order]) for own in (data.place[:, 0], data.config_type))
    is_held, frames_left = np.zeros(len(order), bool), has_element.sum(axis=0)

    groups_left = [(own, _sizes_to_keep(own, count)) for own in (files, types)]

    def can_spare(place: int) -> bool:
        is_last = any(left[own[place]] == 1 for own, left in groups_left)
        return not (is_held[place] or is_last) and bool((frames_left[has_element[place]] > 1).all())

    def hold(place: int) -> None:
        is_held[place] = True
        frames_left[has_element[place]] -= 1
        for own, left in groups_left:
            left[own[place]] -= 1

    for _ in range(count):
        worth = _uncovered_size(files, is_held) + _uncovered_size(types, is_held)
        is_uncovered = ~has_element[is_held].any(axis=0) & (frames_left > 1)
        worth += has_element[:, is_uncovered] @ frames_left[is_uncovered]
        by_worth = np.argsort(-worth, kind="stable")[: np.count_nonzero(worth)]
        if (place := next(filter(can_spare, by_worth.tolist()), None)) is None:
            break
        hold(place)
    # Among small groups, such as files of one frame, the draw is simply random.
    kinds = [own * (np.bincount(own)[own] * count >= len(own)) for own in (files + 1, types + 1)]
    missing = count - is_held.sum()
    for place in _in_proportion(_numbered(kinds[0] * (len(order) + 1) + kinds[1]), is_held):
        if missing and can_spare(place):
            hold(place)
            missing -= 1
    return np.sort(order[is_held])


def _numbered(keys: Integers) -> Integers:
    return np.unique(keys, return_inverse=True)[1]


def _sizes_to_keep(groups: Integers, count: int) -> Integers:
    """[groups]. Many groups of one frame are only the frames' names, and have a size of 0."""
    sizes = np.bincount(groups)
    return sizes * (sizes > 1) if np.count_nonzero(sizes == 1) > count else sizes


def _uncovered_size(groups: Integers, is_held: Flags) -> Integers:
    """[frames]: the size of each one's group, or 0 if that has a held frame or none to spare."""
    sizes = np.bincount(groups)
    sizes[groups[is_held]] = 0
    return (sizes * (sizes > 1))[groups]


def _in_proportion(groups: Integers, is_held: Flags) -> list[int]:
    """The places in such an order that any first few have each group's share."""
    by_group, sizes = np.lexsort([~is_held, groups]), np.bincount(groups)
    rank = np.empty(len(groups))
    rank[by_group] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.argsort((rank + 0.5) / sizes[groups], kind="stable").tolist()
