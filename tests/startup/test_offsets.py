"""Offsets between files, judged on the labels alone, as from scratch, or on a start's errors."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc100

from mpi_train.config.accept import Doubts
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.errors import InputError
from mpi_train.startup.labels.offsets import Errors, check_offsets, fit_offsets
from mpi_train.startup.references.residuals import Residuals, residuals_of
from tests.data.reading import read
from tests.startup.cells import cells, labelled, write
from tests.structures import shared_file
from tools.benchmarks.offsets import SIZE, survey

CU, AU = 29, 79


@pytest.fixture
def errors(tmp_path):
    def of_files(*files, missed=1.0):
        """The start misses that part of each label, but knows nothing of `info["shift"]`."""
        paths = [write(tmp_path / f"{'abcd'[n]}.xyz", file) for n, file in enumerate(files)]
        whole = Subset.whole(dataset_from_frames(read(*paths)[0], 5.0))
        energy, forces = residuals_of(whole, None)
        shifts = [atoms.info.get("shift", 0) for file in files for atoms in file]
        return Errors(whole, Residuals(missed * energy + shifts, missed * forces))

    return of_files


def strained(offsets=None):
    return [labelled(bulk("Cu", a=a, cubic=True), offsets) for a in np.linspace(3.55, 3.65, 9)]


def slabs(offsets=None):
    built = (fcc100("Cu", (1, 1, 3), a, vacuum=6, periodic=True) for a in (3.58, 3.59, 3.6, 3.61))
    return [labelled(Atoms(s.numbers, s.positions, cell=s.cell, pbc=True), offsets) for s in built]


def check(errors):
    check_offsets([errors], SIZE, Doubts(()))


def fit(*sets, accept=()):
    return [list(own.values()) for own in fit_offsets(list(sets), SIZE, False, Doubts(accept))]


def test_a_surface_energy_is_neither_refused_nor_erased(errors):
    both = errors(strained(), slabs())
    assert np.ptp(both.residuals.energy) > 0.25
    check(both)
    assert not np.any(fit(both))


def test_a_file_of_mixed_kinds_is_shifted_by_its_like_structures(errors):
    other = {"Cu": 0.3}
    both = errors(cells("Cu4", 12), cells("Cu4", 4, 1, other) + slabs(other))
    with pytest.raises(InputError, match=r"b\.xyz lie \+0\.[23]\d* eV/atom .* Cu .*a\.xyz"):
        check(both)
    assert fit(both)[0][1][CU] == pytest.approx(0.3, abs=0.02)


def test_a_shift_that_nothing_fixes_is_refused(errors):
    both = errors(strained(), slabs({"Cu": -100}))
    with pytest.raises(InputError, match="uncertain_offsets"):
        fit(both)
    assert fit(both, accept=("uncertain_offsets",))[0][1][CU] == pytest.approx(-100, abs=0.5)


def test_each_element_has_its_own_offset(errors):
    def alloys(count, seed, gold):
        offsets = {"Cu": -45_000.0, "Au": -518_000.0 + gold}
        return cells("Cu4", count, seed, offsets) + cells("Cu2Au2", count, seed, offsets)

    check(errors(alloys(8, 0, 0), alloys(6, 1, 0)))
    both = errors(alloys(8, 0, 0), alloys(6, 1, 2))
    with pytest.raises(InputError, match="energy_offsets"):
        check(both)
    assert fit(both)[0][1][[CU, AU]] == pytest.approx([0, 2], abs=0.05)


def test_a_validation_file_takes_the_offset_of_its_own_code(errors):
    train = errors(strained() + slabs(), strained({"Cu": 0.3}))
    _, valid = fit(train, errors(slabs(), strained({"Cu": 0.3})[:3]))
    assert [offset[CU] for offset in valid] == pytest.approx([0, 0.3], abs=0.01)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_good_start_sees_an_offset_in_a_few_hotter_frames(errors, count):
    hotter = cells("Cu4", count, seed=1)
    for seed, atoms in enumerate(hotter):
        atoms.rattle(0.07, seed=seed)
        labelled(atoms)
    check(errors(cells("Cu4", 5), hotter, missed=0.1))
    for atoms in hotter:
        atoms.info["shift"] = 0.3
    with pytest.raises(InputError, match="energy_offsets"):
        check(errors(cells("Cu4", 5), hotter, missed=0.1))


@pytest.mark.parametrize("sizes", [(8, 2), (8, 5), (8, 1, 1, 1)])
def test_one_failed_job_is_no_offset(errors, sizes):
    files = [cells("Cu4", size, seed) for seed, size in enumerate(sizes)]
    files[-1][0].info["shift"] = 3.0
    check(errors(*files, missed=0.1))


def test_of_very_many_files_the_odd_one_is_judged(errors, monkeypatch):
    monkeypatch.setattr("mpi_train.startup.labels.offsets.MOST_FILES", 1)
    files = [cells("Cu4", 9 - n, n, {"Cu": 0.5 * (n == 3)}) for n in range(4)]
    with pytest.raises(InputError, match=r"d\.xyz lie"):
        check(errors(*files))


def test_public_molybdenum_passes_in_any_files_unless_one_is_shifted():
    whole = Subset.whole(dataset_from_frames(read(shared_file("molybdenum/train_40.xyz"))[0], 5.0))
    found = survey(whole.dataset, residuals_of(whole, None))
    assert "same 0/" in found and "half 3/3" in found
