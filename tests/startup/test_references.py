import numpy as np
import pytest
from ase import Atoms

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.startup import sample as sampling
from mpi_train.startup.references.refit import fit_per_element, with_energy
from tests.structures import frame_of

TRUE = np.zeros(95)
TRUE[[1, 6, 8, 79]] = -13.6, -1030.0, -2041.0, -518_000.0  # eV, as all-electron codes give


def subset_of(formulas):
    """The model is taken to predict -1 eV an atom, and the labels to be that plus TRUE."""
    frames = []
    for formula in formulas:
        atoms = Atoms(formula)
        atoms.positions[:, 0] = np.arange(len(atoms))
        energy = TRUE[atoms.numbers].sum() - len(atoms)
        frames.append(frame_of(atoms, energy=energy))
    dataset = dataset_from_frames(frames, 2.0)
    return Subset(dataset, np.arange(len(formulas))), Subset.whole(dataset)


def refit(train, sample):
    labelled, predicted = with_energy(train), -1.0 * sample.dataset.atom_count[sample.rows]
    modelled = labelled.dataset.sum_by_element(
        labelled.rows, fit_per_element(sample, predicted, np.zeros(95))
    )
    return fit_per_element(labelled, train.dataset.energy[labelled.rows] - modelled, np.zeros(95))


def worst_error(subset, correction):
    return np.abs(subset.dataset.sum_by_element(subset.rows, correction - TRUE)).max()


def test_enough_compositions_give_each_elements_energy():
    np.testing.assert_allclose(refit(*subset_of(["H2O", "CH4", "CO2", "AuH"])), TRUE, atol=1e-3)


def test_one_composition_is_enough_and_absent_elements_are_left_alone():
    train, sample = subset_of(["H2O", "H4O2"])
    correction = refit(train, sample)
    assert worst_error(train, correction) < 1e-6
    assert np.flatnonzero(correction).tolist() == [1, 8]


def test_a_composition_outside_the_sample_is_fitted_too():
    train, _ = subset_of(["H2O"] * 20 + ["H3O"])
    assert worst_error(train, refit(train, Subset(train.dataset, np.arange(5)))) < 0.05


def test_a_small_error_on_a_few_defects_does_not_move_the_elements_apart():
    train, sample = subset_of(["C125O125"] * 4 + ["C125O124"] * 2)
    data = train.dataset
    data.energy[:] = data.atom_count * np.array([-1.0] * 4 + [-0.99] * 2)
    assert np.abs(refit(train, sample)).max() < 0.01


def test_a_frame_without_weight_is_not_trusted():
    train, sample = subset_of(["H2O"] * 3)
    train.dataset.energy[0], train.dataset.weights[0, 0] = 1e6, 0
    assert worst_error(train, refit(train, sample)) == pytest.approx(0, abs=1e-6)


def test_the_sample_is_bounded_and_has_every_element():
    sample = sampling.draw_sample(subset_of(["H2O"] * 500 + ["AuH"])[0], most_frames=20)
    assert len(sample.rows) <= 21 and sample.elements().tolist() == [1, 8, 79]


def test_rounding_does_not_decide_what_the_compositions_leave_open():
    train, _ = subset_of(["H2O", "CAu2", "H4O2", "C2Au4", "H6O3"])
    totals = np.random.RandomState(0).normal(size=5)
    first, second = (fit_per_element(train, totals + nudge, np.zeros(95)) for nudge in (0, 1e-13))
    np.testing.assert_allclose(first, second, rtol=0, atol=1e-11)
