"""The check for holes, with pair potentials whose walls are known."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from scipy.spatial.distance import pdist

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.inference.evaluator import Predicted
from mpi_train.parallel.world import join_world
from mpi_train.report.holes import check_holes, hole_warning
from tests.structures import frame_of

COPPER_DIMER = Atoms("Cu2", [[0, 0, 0], [0, 0, 2.5]])


def wall(r):
    return 1e3 * np.exp(-3.5 * r)


def predictor(pair_energy, seen=None):
    def predict(frames):
        positions = np.split(frames.dataset.positions, frames.dataset.atom_start[1:-1])
        if seen is not None:
            seen.extend(positions)
        return Predicted(np.array([pair_energy(pdist(own)).sum() for own in positions]), None, None)

    return predict


def check(structures, *predictors):
    train = Subset.whole(dataset_from_frames([frame_of(atoms) for atoms in structures], 5.0))
    return check_holes(join_world(), train, 5.0, *predictors)


@pytest.mark.parametrize(
    ("pair_energy", "has_hole"),
    [
        (wall, False),
        (lambda r: wall(r) - 3 * np.exp(-((r - 2) ** 2) / 0.1), False),  # a bond on the way
        (lambda r: wall(r) - 30 * np.exp(-((r - 1.5) ** 2) / 0.05), True),  # a pit before the wall
        (lambda r: wall(r) - 20 / r**8, True),
        (lambda r: 0 * r, True),
        (lambda r: np.where(r < 2, np.nan, wall(r)), True),
    ],
)
def test_a_hole_is_warned_of_beside_the_start(pair_energy, has_hole):
    holes = check([COPPER_DIMER], predictor(pair_energy), predictor(wall))
    (pair,) = holes["pairs"]
    assert pair["model"]["has_hole"] == has_hole == bool(hole_warning(holes))
    if has_hole:  # a high barrier alone would seem to pass
        cause = "falls far below" if pair["model"]["barrier"] >= 5 else "where 5 eV is safe"
        assert "Cu–Cu" in hole_warning(holes) and cause in hole_warning(holes)
    assert pair["start"]["barrier"] == pytest.approx(wall(0.3 * 2 * 1.32) - wall(2.5))


def test_each_pair_of_elements_is_pushed_from_its_closest_distance():
    alloy = bulk("CuAu", "cesiumchloride", a=3.0)
    holes = check([bulk("Cu", a=3.6), alloy], predictor(wall))
    starts = {pair["elements"]: pair["distances"][0] for pair in holes["pairs"]}
    assert starts == pytest.approx({"Cu–Cu": 2.5456, "Cu–Au": 2.5981, "Au–Au": 3.0})
    assert hole_warning(holes) is None


def test_the_work_does_not_grow_with_the_frame():
    small, large = [], []
    check([bulk("Cu", a=3.6)], predictor(wall, small))  # whose pair is an atom and its image
    check([bulk("Cu", a=3.6).repeat(6)], predictor(wall, large))
    assert np.sort(pdist(small[-1])) == pytest.approx(np.sort(pdist(large[-1])))


def test_data_without_pairs_has_no_check():
    assert check([Atoms("Cu")], predictor(wall)) is None and hole_warning(None) is None
