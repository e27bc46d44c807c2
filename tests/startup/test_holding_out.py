"""Which frames are held out for validation."""

import dataclasses

import numpy as np
import pytest

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.startup.holding_out import hold_out
from tests.data.format_samples import random_crystals


def frames_with(types, files=None, elements=()):
    """Of copper. Frame n also has an atom of `elements[n]`."""
    frames = random_crystals(0, len(types))
    for number, frame in enumerate(frames):
        frame.numbers[:] = 29
        frame.numbers[0] = elements[number] if number < len(elements) else 29
    data = dataset_from_frames(frames, 3.0)
    place = data.place.copy()
    place[:, 0] = files or 0
    return Subset.whole(dataclasses.replace(data, config_type=np.array(types), place=place))


@pytest.mark.parametrize("seed", range(5))
def test_every_file_type_and_element_gets_a_frame_and_keeps_one(seed):
    types, files = np.repeat([0, 1, 2, 3], [2, 3, 15, 24]).tolist(), [0] * 42 + [1] * 2
    frames = frames_with(types, files, elements=[29] * 6 + [79, 79, 47])
    rows = hold_out(frames, 5, seed)
    held, left = (Subset(frames.dataset, own) for own in (rows, np.setdiff1d(frames.rows, rows)))
    for part in (held, left):
        assert set(np.take(types, part.rows)) == {0, 1, 2, 3}
        assert set(np.take(files, part.rows)) == {0, 1}
    assert len(rows) == 5 and held.elements().tolist() == [29, 79]
    assert left.elements().tolist() == [29, 47, 79]


def test_groups_get_their_shares():
    types = np.repeat([0, 1, 2], [60, 30, 10])
    rows = hold_out(frames_with(types.tolist()), 20, seed=0)
    assert np.bincount(types[rows]).tolist() == [12, 6, 2]


def test_a_file_for_each_frame_leaves_the_draw_to_the_seed_and_the_types():
    types = np.repeat([0, 1], [30, 10])
    frames = frames_with(types.tolist(), files=list(range(40)))
    first, second = (hold_out(frames, 8, seed) for seed in (0, 1))
    assert np.bincount(types[first]).tolist() == [6, 2] and first.tolist() != second.tolist()
    assert hold_out(frames, 8, 0).tolist() == first.tolist()


def test_no_frame_goes_whose_element_no_other_has():
    assert not len(hold_out(frames_with([0] * 3, elements=[13, 47, 79]), 2, seed=0))


def test_the_only_frame_of_a_type_is_trained_on():
    frames = frames_with([1, 2, 3] + [0] * 9)
    assert all(hold_out(frames, 6, seed).min() >= 3 for seed in range(5))
