"""The neighbour search against a brute force, and the geometry that it refuses."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from mpi_train.data import limits, neighbours
from mpi_train.data.neighbours import find_edges
from mpi_train.errors import InputError
from mpi_train.records import Frame, Origin

PERIODICITIES = list(itertools.product([False, True], repeat=3))


def frame_of(positions, cell=(0, 0, 0), pbc=True):
    cell = np.array(cell, dtype=float)
    return Frame(
        np.ones(len(positions), dtype=int),
        np.array(positions, dtype=float),
        np.diag(cell) if cell.ndim == 1 else cell,
        np.broadcast_to(pbc, 3),
        Origin("a.xyz", 3, 10),
    )


def in_order(centre, neighbour, vectors):
    rows = np.column_stack([centre, neighbour, vectors])
    return rows[np.lexsort(rows.round(4).T[::-1])]


def brute_force(frame, cutoff, images=6):
    shifts = np.array(
        list(itertools.product(*(range(-images * p, images * p + 1) for p in frame.pbc.tolist())))
    )
    between = frame.positions[None, :, None] - frame.positions[:, None, None] + shifts @ frame.cell
    distance = np.linalg.norm(between, axis=-1)
    within = (distance < cutoff) & (distance > 0)
    return in_order(*np.nonzero(within)[:2], between[within])


def searched(frame, cutoff):
    edges = find_edges(frame, cutoff)
    centre = np.repeat(np.arange(len(frame.numbers)), edges.degree)
    vectors = edges.positions[edges.neighbour] - edges.positions[centre] + edges.shift @ frame.cell
    return in_order(centre, edges.neighbour, vectors)


def random_frame(rng, pbc):
    cell = np.diag(rng.uniform(2, rng.choice([3, 14]), 3) * rng.choice([-1, 1], 3))
    cell = (np.eye(3) + rng.uniform(-0.25, 0.25, (3, 3))) @ cell
    fractions = np.array([[0, 0, 0], [0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.2, 0.3, 0.8]])
    fractions = (fractions + rng.uniform(-0.05, 0.05, (5, 3)))[: rng.integers(1, 6)]
    frame = frame_of(fractions @ cell, cell, pbc)
    frame.cell[~frame.pbc] *= rng.choice([0, 1e-3, 1, 1e4])  # they must not matter
    return frame


@pytest.mark.parametrize("pbc", PERIODICITIES)
def test_random_cells_match_a_brute_force(pbc):
    rng = np.random.default_rng(0)
    for _ in range(25):
        frame = random_frame(rng, pbc)
        expected = brute_force(frame, 5.0)
        assert_allclose(searched(frame, 5.0), expected, atol=1e-9)

        # The same structure, far from the origin, unwrapped, and in a badly skewed basis.
        jumps = rng.integers(-100_000, 100_000, frame.positions.shape) * frame.pbc
        frame.positions += jumps @ frame.cell + 1000
        for first, second in itertools.pairwise(np.flatnonzero(pbc)):
            frame.cell[second] += 17 * frame.cell[first]
        assert_allclose(searched(frame, 5.0), expected, atol=1e-8)


@pytest.mark.parametrize("pbc", PERIODICITIES)
def test_counting_ahead_is_exact(pbc, monkeypatch):
    rng = np.random.default_rng(1)
    frames = [random_frame(rng, pbc) for _ in range(5)]
    sizes = [len(brute_force(frame, 5.0)) for frame in frames]
    monkeypatch.setattr(neighbours, "_FEW_EDGES", 0)
    for frame, size in zip(frames, sizes, strict=True):
        monkeypatch.setattr(limits, "MAX_EDGES", size)
        assert len(find_edges(frame, 5.0).neighbour) == size
        monkeypatch.setattr(limits, "MAX_EDGES", size - 1)
        with pytest.raises(InputError, match="neighbours in one frame"):
            find_edges(frame, 5.0)


@pytest.mark.parametrize(("size", "pbc"), [(0, False), (1000, False), (1000, True), (1e6, True)])
def test_a_molecule_needs_no_box_and_bears_a_huge_one(size, pbc):
    frame = frame_of([[0, 0, -0.6], [0, 0, 0.6], [0, 0, 9]], [size] * 3, pbc)
    assert_allclose(searched(frame, 5.0), [[0, 1, 0, 0, 1.2], [1, 0, 0, 0, -1.2]], atol=1e-9)


def test_pairs_at_the_very_cutoff_come_in_both_directions_or_neither():
    frame = frame_of(np.array(list(np.ndindex(3, 3, 3))) * 2.5 + 0.1, [7.5] * 3)
    rows = searched(frame, 5.0)
    assert_allclose(rows, in_order(rows[:, 1], rows[:, 0], -rows[:, 2:]), atol=1e-9)


def test_results_repeat_and_outlive_the_search():
    frame = random_frame(np.random.default_rng(2), (True, True, True))
    before = frame.positions.copy()
    first = find_edges(frame, 5.0)
    find_edges(frame_of([[0, 0, 0]], [2, 2, 2]), 5.0)
    assert all(map(np.array_equal, first, find_edges(frame, 5.0)))
    assert np.array_equal(frame.positions, before)


@pytest.mark.parametrize(
    ("frame", "part"),
    [
        (frame_of([[0, 0, 0], [0, 0, 0]], pbc=False), "atoms 0 and 1 (counted from 0) overlap."),
        (frame_of([[2, 2, 2], [0, 0, 0], [0, 0, 3.99]], [4, 4, 4]), "overlap through a periodic"),
        (frame_of([[0, 0, 0]], [4, 4, 0]), "flat"),
        (frame_of([[0, 0, 0]], [0, 0, 0], [True, False, False]), "flat"),
        (frame_of([[0, 0, 0]], [[4, 0, 0], [0, 4, 0], [4, 4, 0]]), "flat"),
        (frame_of([[0, 0, 0]], [4, 4, 1e-6]), "thinner"),
        (frame_of([[0, 0, 0]], [4, 4, 1e-300]), "the cell"),
        (frame_of([[0, 0, 0]], [[4, 0, 0], [0, 4, 0], [2, 2, 1e-3]]), "thinner"),
        (frame_of([[0, 0, 0]], [[4, 0, 0], [0, 4, 0], [4e5, 0, 4]]), "too skewed"),
        (frame_of([[0, 0, 0]], [4, 4, np.nan]), "not finite"),
        (frame_of([[0, 0, np.nan]], [4, 4, 4]), "finite"),
        (frame_of([[0, 0, 0]], [0.5, 0.5, 0.5]), "the limit is 2000"),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_bad_geometry_is_refused_by_frame(frame, part):
    with pytest.raises(InputError) as caught:
        find_edges(frame, 5.0)
    assert str(caught.value).startswith("a.xyz, line 10, frame 3: ")
    assert part in str(caught.value)


@pytest.mark.parametrize(
    ("cell", "pbc", "height"),
    [
        ((6, 6, 6e5), True, 1),
        ((2000, 2000, 6), True, 1),
        ((6, 6, 0), (1, 1, 0), 1e7),
        (0, False, 1e7),
    ],
)
def test_an_absurdly_elongated_structure_is_refused(cell, pbc, height):
    with pytest.raises(InputError, match="too elongated"):
        find_edges(frame_of([(0, 0, 0), (1, 1, height)], np.broadcast_to(cell, 3), pbc), 5.0)
