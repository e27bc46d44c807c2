"""The dynamics, with ASE's EMT, and the choice among its frames."""

import numpy as np
import pytest
from ase.build import fcc100
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms

from mpi_train.data.dataset import dataset_from_frames
from mpi_train.errors import InputError
from mpi_train.inference.selection import signature_of
from mpi_train.simulation.structures import frame_of
from mpi_train.workflows.learn.exploration import MdRun, plan_runs, ready_to_move, simulate
from mpi_train.workflows.learn.frames import read_structures
from mpi_train.workflows.learn.selecting import Assessment, choose, doubtful
from tests.simulation.calculators import Attracting
from tests.workflows.learn.test_labeller import cell, config


def structure(atoms, path):
    atoms.write(path, parallel=False)
    return read_structures([str(path)], config())[0]


def dynamics(run, calculator, steps):
    random = np.random.RandomState(0)
    atoms = ready_to_move(None, run, calculator, random)
    settings = config(md_steps=steps, time_step=5)
    return simulate(atoms, run, settings, 2, random)


def test_fixed_atoms_stay_and_a_slab_has_no_pressure(tmp_path):
    slab = fcc100("Cu", (2, 1, 3), vacuum=7, periodic=True)
    slab.set_constraint(FixAtoms([0, 1]))
    slab = structure(slab, tmp_path / "POSCAR")
    found = dynamics(MdRun(slab, 800, None, 0), EMT(), 6)
    moved = np.linalg.norm(found.end.positions - slab.positions, axis=1)
    assert moved[:2].max() == 0 < moved[2:].min() and not found.frames[-1][1].constraints
    settings = config(pressure=("0", "5"), md_runs=3)
    runs = plan_runs([slab, structure(cell(), tmp_path / "cell.xyz")], settings)
    assert [run.pressure for run in runs] == [None, 0, 5]
    with pytest.raises(InputError, match="without vacuum"):
        plan_runs([slab], settings)


def test_a_run_that_explodes_offers_only_its_frames_before(tmp_path):
    run = MdRun(structure(cell(), tmp_path / "cell.xyz"), 300, None, 0)
    found = dynamics(run, Attracting(sigma=2.3, epsilon=0.02), 500)
    assert found.end is None and found.explosion and found.frames
    for _, atoms in found.frames:
        assert np.sort(atoms.get_all_distances(mic=True), axis=1)[:, 1].min() > 1.2


def test_the_choice_is_doubtful_and_unlike_the_labelled_frames_and_each_other():
    def assessed(atoms, spread):
        data = dataset_from_frames([frame_of(atoms, "")], 5.0)
        return Assessment(signature_of(data, 0, 5.0, -np.arange(len(atoms))), spread, spread)

    seeds_and_spreads = [(0, 0.9), (1, 0.8), (1, 0.79), (2, 0.3), (3, 0.001), (4, 50)]
    candidates = [assessed(cell(seed, 0.2), spread) for seed, spread in seeds_and_spreads]
    assert doubtful(candidates, 0.01) == [0, 1, 2, 3]
    assert choose(candidates[:4], [candidates[0].signature], 3) == [1, 3]
