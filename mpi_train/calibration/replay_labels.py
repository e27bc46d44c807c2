"""Labels for general structures that hold a fine-tuned model to what it knew."""

import dataclasses

import numpy as np
from loguru import logger

from mpi_train.calibration.references import refit_correction
from mpi_train.calibration.sample import draw_sample
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.errors import InputError
from mpi_train.evaluation.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group


def labelled_for_replay(group: Group, evaluator: Evaluator, general: Subset) -> Dataset:
    """Collective. `evaluator` has the starting model, with the training data's reference energies.

    Energies that the frames have may come from another DFT code, so they move by one value an
    element, to where that model has them. It then fills in frames that lack energy or forces.
    """
    data, rows = general
    labelled = Subset(data, general.having("energy"))
    if len(labelled.rows):
        sample = Subset(data, group.from_root(lambda: draw_sample(labelled).rows))
        modelled = _predicted(group, evaluator, sample).energy
        size = len(evaluator.model.reference_energies)
        offsets = group.from_root(lambda: refit_correction(labelled, sample, modelled, size))
        moved = data.energy - data.sum_by_element(np.arange(len(data)), offsets)
        data = dataclasses.replace(data, energy=moved)
    lacking = Subset(data, rows[~data.has_label[rows, :2].all(axis=1)])
    if not len(lacking.rows):
        return data
    logger.info(f"The starting model labels {len(lacking.rows):,} of {len(rows):,} replay frames")
    return _filled_in(lacking, _predicted(group, evaluator, lacking))


def _predicted(group: Group, evaluator: Evaluator, subset: Subset) -> Predicted:
    predicted = group.broadcast(evaluator.predict_together(group, subset))
    broken = subset.rows[~np.isfinite(predicted.energy)]
    if len(broken):
        raise InputError(
            f"{subset.dataset.origin(broken[0])}: the starting model predicts no finite energy for "
            "this structure. Remove it from --replay_data_path."
        )
    return predicted


def _filled_in(lacking: Subset, predicted: Predicted) -> Dataset:
    data, rows = lacking
    energy, forces, stress = map(np.array, (data.energy, data.forces, data.stress))
    no_energy, no_forces, no_stress = ~data.has_label[rows].T
    energy[rows[no_energy]] = predicted.energy[no_energy]
    forces[data.atoms_of(rows[no_forces])] = predicted.forces[no_forces[data.owners(rows)]]
    stress[rows[no_stress]] = predicted.stress[no_stress]
    has_label = np.array(data.has_label)
    has_label[rows, :2] = True
    has_label[rows, 2] |= data.pbc[rows].all(axis=1)
    return dataclasses.replace(
        data, energy=energy, forces=forces, stress=stress, has_label=has_label
    )
