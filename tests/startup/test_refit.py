"""The refit and the search for outliers, on made-up residuals."""

import numpy as np
import pytest

from mpi_train.startup.labels.outliers import FAR_FROM_A_GENERAL_MODEL, Energies, energy_outliers
from mpi_train.startup.references.compositions import Compositions, fractions_of, representatives
from mpi_train.startup.references.refit import reference_change
from mpi_train.startup.references.residuals import Residuals

SIZE = 95
NO_EARLIER_ROUND = np.zeros((0, SIZE))
ALL_ELECTRON = -14 * np.arange(SIZE) ** 2.4  # eV


def many_elements(frames=100, seed=0):
    """Each frame has its own composition, and the first an element that no other has."""
    random, counts = np.random.RandomState(seed), np.zeros((frames, SIZE), int)
    for row in counts:
        row[random.choice(range(1, 40), 3, replace=False)] = random.randint(1, 5, 3)
    counts[0, 60] = 2
    return Compositions(counts, np.arange(frames)), random.laplace(0, 0.025, frames)


def repeated(formulas, frames=6):
    counts = np.rint(fractions_of(formulas, SIZE) * 499 * 840).astype(int)
    return Compositions(counts, np.repeat(np.arange(len(formulas)), frames))


def outliers(compositions, residuals, labels=None, forces=0.1, neighbours=40.0):
    ones = np.ones(len(residuals))
    labels = residuals - 5 if labels is None else labels
    errors = Residuals(residuals, forces * ones)
    energies = Energies(compositions, labels, errors, neighbours * ones, ones > 0)
    return np.flatnonzero(energy_outliers(energies, FAR_FROM_A_GENERAL_MODEL)).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_a_models_own_errors_move_nothing(seed):
    assert not reference_change(*many_elements(seed=seed), NO_EARLIER_ROUND).any()


@pytest.mark.parametrize("offsets", [ALL_ELECTRON, np.full(SIZE, 0.06), 3.0 * np.eye(SIZE)[8]])
def test_another_codes_offsets_are_fitted(offsets):
    compositions, noise = many_elements()
    residuals = noise + compositions.per_atom(offsets)
    change = reference_change(compositions, residuals, NO_EARLIER_ROUND)
    assert np.abs(residuals - compositions.per_atom(change)).mean() < 1.2 * np.abs(noise).mean()
    assert not change[61:].any()


def test_a_few_poor_energies_do_not_move_the_fit():
    residuals = np.array([1.0] * 8 + [1.4] * 2)
    change = reference_change(repeated(["Cu"], 10), residuals, NO_EARLIER_ROUND)
    assert change[29] == pytest.approx(1.0)


def test_a_small_error_on_defects_does_not_move_the_elements_apart():
    residuals = np.repeat([1.0, 1.01], 6)
    change = reference_change(repeated(["CO", "C250O249"]), residuals, NO_EARLIER_ROUND)
    assert abs(change[6] - change[8]) < 0.02


@pytest.mark.parametrize(
    ("earlier", "new"),
    [(["Cu"], ["Cu3Au"]), (["C3H3O4"], ["C4H3O"]), (["CuAu"], ["Cu"]), (["Cu"], ["Cu", "CuAu"])],
)
def test_only_what_earlier_compositions_left_open_moves(earlier, new):
    held, compositions = fractions_of(earlier, SIZE), repeated(new)
    residuals = np.repeat([0.03 if formula in earlier else 300.0 for formula in new], 6)
    change = reference_change(compositions, residuals, held)
    np.testing.assert_allclose(held @ change, 0, atol=1e-9)
    np.testing.assert_allclose(compositions.per_atom(change), residuals, atol=0.031)


def test_a_contradiction_moves_no_more_than_it_must():
    held, compositions = fractions_of(["Cu", "Ag"], SIZE), repeated(["Ag", "CuAu"])
    change = reference_change(compositions, np.repeat([2.0, 0.5], 6), held)
    np.testing.assert_allclose(change[[29, 47, 79]], [0, 2, 1], atol=0.01)


def test_a_bounded_list_of_compositions_keeps_the_rare_ones():
    formulas = [f"Cu{count}Au" for count in range(2, 400)] + ["NaCl"]
    kept = representatives(formulas, 100, SIZE)
    assert len(kept) == 100 and "NaCl" in kept


@pytest.mark.parametrize("frame", [0, 1, 50])
def test_a_wrong_energy_is_found_even_where_a_rare_element_could_absorb_it(frame):
    compositions, residuals = many_elements()
    residuals[frame] += 3
    assert outliers(compositions, residuals) == [frame]


def test_wrong_energies_are_found_beside_another_codes_offsets():
    compositions, noise = many_elements(200)
    residuals = noise + compositions.per_atom(ALL_ELECTRON)
    assert outliers(compositions, residuals) == []
    residuals[[5, 6, 7]] += [5000, 30, -3]
    labels = residuals - 5
    residuals[0], labels[0] = 5, 0
    assert outliers(compositions, residuals, labels) == [0, 5, 6, 7]


def test_sound_frames_that_stand_out_are_no_outliers():
    compositions, noise = many_elements()
    assert outliers(compositions, noise + compositions.per_atom(8.0 * np.eye(SIZE)[8])) == []
    assert outliers(compositions, noise + 1.2 * (np.arange(100) == 9)) == []  # a hard compound
    one, is_last = repeated(["Si"], 100), np.arange(100) == 99
    assert outliers(one, noise + 2 * is_last) == [99]
    assert outliers(one, noise + 2 * is_last, forces=0.1 + 3 * is_last) == []  # a poor model there
    assert outliers(one, noise + 2 * is_last, neighbours=40 - 39 * is_last) == []  # a dimer
    assert outliers(one, noise + np.r_[np.zeros(88), 0.1 * 1.6 ** np.arange(12)]) == []  # squeezed
    assert outliers(one, noise + 1.0 * (np.arange(100) < 40)) == []  # two kinds of data
