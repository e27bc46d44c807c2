"""Labels for general structures that hold a fine-tuned model to what it knew."""

import dataclasses

import numpy as np

from mpi_train.calibration.references import refit_correction
from mpi_train.calibration.sample import draw_sample
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.errors import InputError
from mpi_train.evaluation.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group


def labelled_for_replay(group: Group, evaluator: Evaluator, general: Subset) -> Dataset:
    """Collective. `evaluator` has the starting model, with the training data's reference energies.

    A frame with no label takes that model's predictions. The others may come from another DFT
    code, so their energies move by one value an element, to where that model has them.
    """
    data, rows = general
    is_bare = ~data.has_label[rows].any(axis=1)
    bare, labelled = Subset(data, rows[is_bare]), Subset(data, rows[~is_bare])
    if len(labelled.having("energy")):
        sample = Subset(data, group.from_root(lambda: draw_sample(labelled).rows))
        modelled = _predicted(group, evaluator, sample).energy
        size = len(evaluator.model.reference_energies)
        offsets = group.from_root(lambda: refit_correction(labelled, sample, modelled, size))
        moved = data.energy - data.sum_by_element(np.arange(len(data)), offsets)
        data = dataclasses.replace(data, energy=moved)
    return _with_labels(data, bare, _predicted(group, evaluator, bare)) if is_bare.any() else data


def _predicted(group: Group, evaluator: Evaluator, subset: Subset) -> Predicted:
    predicted = group.broadcast(evaluator.predict_together(group, subset))
    broken = subset.rows[~np.isfinite(predicted.energy)]
    if len(broken):
        raise InputError(
            f"{subset.dataset.origin(broken[0])}: the starting model predicts no finite energy for "
            "this structure. Remove it from --replay_data_path."
        )
    return predicted


def _with_labels(data: Dataset, bare: Subset, predicted: Predicted) -> Dataset:
    energy, forces, stress = map(np.array, (data.energy, data.forces, data.stress))
    has_label = np.array(data.has_label)
    energy[bare.rows], stress[bare.rows] = predicted.energy, predicted.stress
    forces[data.atoms_of(bare.rows)] = predicted.forces
    has_label[bare.rows, :2] = True
    has_label[bare.rows, 2] = data.pbc[bare.rows].all(axis=1)
    return dataclasses.replace(
        data, energy=energy, forces=forces, stress=stress, has_label=has_label
    )
