"""A model's errors on the labels that it asked for, before it is trained on them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from ase import Atoms

from mpi_train.inference.prediction import Totals
from mpi_train.inference.prediction_file import error_sums
from mpi_train.records import Frame

Judged = tuple[Frame, Atoms]  # a label, and the prediction of the model that asked for it


def errors_before_training(new: Sequence[Judged], fitted: set[int]) -> dict[str, float]:
    """`fitted` are the elements whose reference energies come from this labeller's settings.

    A frame with others has an arbitrary offset, so only differences within its composition count.
    """
    frames, predicted = [frame for frame, _ in new], [atoms for _, atoms in new]
    unfitted = defaultdict[str, dict[int, float]](dict)  # errors in eV/atom, by formula and index
    for index, (frame, atoms) in enumerate(new):
        if frame.energy is not None and not fitted.issuperset(frame.numbers.tolist()):
            error = (frame.energy - atoms.calc.results["energy"]) / len(atoms)
            unfitted[atoms.get_chemical_formula(empirical=True)][index] = error
    for alike in unfitted.values():
        offset = np.mean(list(alike.values()))
        for index, error in alike.items():
            atoms = predicted[index]
            energy = atoms.calc.results["energy"] + (error - offset) * len(atoms)
            frames[index] = replace(frames[index], energy=energy if len(alike) > 1 else None)
    errors = Totals(len(new), [], *error_sums(frames, predicted)).errors()
    return {f"new_{key}": value for key, value in errors.items() if key != "loss"}
