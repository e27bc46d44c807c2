"""Making a model reproduce the energies of isolated atoms, without training."""

import numpy as np

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import batcher_for, on_host
from mpi_train.model.potential import Potential
from mpi_train.records import Floats
from mpi_train.startup.general_structures import HELD, elements_of, general_structures
from mpi_train.startup.references.isolated_atoms import MOST_COHESION, TOLERANCE, atomic_numbers_of
from mpi_train.startup.sample import draw_sample

HELD_FRAMES = 64  # of the training data, and as many general ones
CONVERGED = TOLERANCE / 50  # eV


def atom_errors(model: Potential, atoms: Subset) -> Floats:
    """[atoms], eV: prediction less label. The model is on the CPU."""
    (data, rows), cpu = atoms, Device()
    graphs = batcher_for(model, data, cpu)(rows).to(cpu).graphs
    learned = on_host(model.predictor(cpu, kernels="plain")(graphs, train=False).energy)
    return learned + model.reference_energies[atomic_numbers_of(atoms)] - data.energy[rows]


def reproduce_atoms(model: Potential, atoms: Subset, train: Subset) -> None:
    """Changes the readout of a float64 model on the CPU."""
    errors = np.abs(atom_errors(model, atoms))
    # A larger error is one of the reference energies, and to absorb it would ruin the model.
    is_fitted = errors < 2 * MOST_COHESION
    if errors[is_fitted].max(initial=0) < CONVERGED:
        return
    held = [train, _general(model)] if model.record.started_from else [train]
    model.fit_isolated_atoms(
        atomic_numbers_of(atoms)[is_fitted],
        atoms.dataset.energy[atoms.rows[is_fitted]],
        [draw_sample(frames, HELD_FRAMES) for frames in held],
        CONVERGED,
    )


def _general(model: Potential) -> Subset:
    """So that a fine-tuned model keeps its predictions for other materials too."""
    frames = general_structures(*elements_of(model), np.arange(HELD_FRAMES), HELD)
    return Subset.whole(dataset_from_frames(frames, model.shape.cutoff))
