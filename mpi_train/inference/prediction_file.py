"""The frames that `predict` writes, and their errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.stress import full_3x3_to_voigt_6_stress

from mpi_train import __version__
from mpi_train.inference.committee import CALIBRATED, frame_spreads
from mpi_train.inference.domain_results import AtomResults, per_volume
from mpi_train.inference.evaluator import Predicted
from mpi_train.loss import ABSOLUTE, SQUARED, SQUARED_VIRIAL, SUMS_SHAPE
from mpi_train.records import GPA_PER_EV_A3, SIX_COMPONENTS, Floats, Frame

STAMP_KEYS = ("predicted_by", "predicted_with", "predicted_energy", "predicted_checksum")
# An earlier prediction's keys give way to this one's.
OWN_KEYS = (
    "energy",
    "free_energy",
    "forces",
    "stress",
    "force_spread",
    "max_force_spread",
    "energy_spread",
    CALIBRATED,
    *STAMP_KEYS,
)
LABEL_KEYS = ("REF_energy", "REF_forces", "REF_stress")


def annotate(
    frames: Sequence[Frame],
    by_model: Sequence[Predicted],
    models: str,
    spread_factor: float | None = None,
) -> list[Atoms]:
    """The models' mean as each frame's result, and its labels under REF_ keys."""
    energy, forces, stress = (np.stack(column) for column in zip(*by_model, strict=True))
    ends = np.cumsum([len(frame.numbers) for frame in frames])
    annotated = []
    for index, frame in enumerate(frames):
        atoms = _with_labels(frame)
        own_forces = forces[:, ends[index] - len(atoms) : ends[index]]
        results = {"energy": energy[:, index].mean(), "forces": own_forces.mean(axis=0)}
        if frame.stress is not None or (frame.pbc.any() and atoms.cell.rank == 3):
            results["stress"] = full_3x3_to_voigt_6_stress(stress[:, index].mean(axis=0))
        atoms.calc = SinglePointCalculator(atoms, **results)
        atoms.info["predicted_by"] = f"mpi_train-{__version__}"
        atoms.info["predicted_with"] = models
        # These two show if a result is replaced later.
        atoms.info["predicted_energy"] = results["energy"]
        atoms.info["predicted_checksum"] = _checksum(results)
        if len(by_model) > 1:
            atoms.info |= frame_spreads(energy[:, index], own_forces, spread_factor)
        annotated.append(atoms)
    return annotated


def add_per_atom(annotated: Atoms, by_model: Sequence[AtomResults]) -> None:
    """The models' mean. The input's columns of the same names are kept under others."""
    results = annotated.calc.results
    for key in {"energies", "stresses"} & annotated.arrays.keys():
        annotated.arrays[f"input_{key}"] = annotated.arrays.pop(key)
    results["energies"] = np.mean([found.energies for found in by_model], axis=0)
    if "stress" in results:
        virials = np.array([found.atom_virials for found in by_model]).mean(axis=0)
        results["stresses"] = per_volume(virials, annotated.cell.array)


def without_results(annotated: Atoms) -> Atoms:
    """For DFT to label. The input's labels go too: in a trajectory, they are a model's."""
    atoms = annotated.copy()
    atoms.info["selected_with"] = atoms.info["predicted_with"]
    inputs = [f"input_{key}" for key in OWN_KEYS + LABEL_KEYS]
    for key in (*LABEL_KEYS, *inputs, *STAMP_KEYS):
        atoms.info.pop(key, None)
        atoms.arrays.pop(key, None)
    return atoms


def is_as_written(atoms: Atoms) -> bool:
    """Whether a frame that is read back has only the results that it was written with."""
    results = atoms.calc.results if atoms.calc else {}
    if "predicted_by" not in atoms.info:
        return "selected_with" in atoms.info and not results.keys() & set(OWN_KEYS)
    rounding = 3e-8 * len(atoms)  # forces are written with eight decimals
    return (
        results.get("energy") == atoms.info.get("predicted_energy")
        and "free_energy" not in results
        and abs(_checksum(results) - atoms.info.get("predicted_checksum", np.inf)) <= rounding
    )


def error_sums(frames: Sequence[Frame], annotated: Sequence[Atoms]) -> tuple[Floats, Floats]:
    """Sums [SUM_KINDS, LABELS] and counts [LABELS], in the units of training."""
    sums, counts = np.zeros(SUMS_SHAPE), np.zeros(3)
    for frame, atoms in zip(frames, annotated, strict=True):
        results, errors = atoms.calc.results, dict[int, Any]()
        if frame.energy is not None:
            errors[0] = (results["energy"] - frame.energy) / len(atoms)
        if frame.forces is not None:
            errors[1] = results["forces"] - frame.forces
            errors[1] = errors[1] if frame.masked is None else errors[1][~frame.masked]
        if frame.stress is not None:
            difference = atoms.get_stress(voigt=False) - frame.stress
            errors[2] = difference * GPA_PER_EV_A3
            virial = difference.ravel()[SIX_COMPONENTS] * atoms.cell.volume / len(atoms)
            sums[SQUARED_VIRIAL, 2] += np.square(virial).sum()
        for kind, error in errors.items():
            sums[ABSOLUTE, kind] += np.abs(error).sum()
            sums[SQUARED, kind] += np.square(error).sum()
            counts[kind] += np.size(error)
    return sums, counts


def _checksum(results: dict[str, Any]) -> float:
    return float(sum(np.abs(results.get(key, 0)).sum() for key in ("forces", "stress")))


def _with_labels(frame: Frame) -> Atoms:
    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    for kept, extras in ((atoms.info, frame.info), (atoms.arrays, frame.arrays)):
        was_predicted = "predicted_by" in (frame.info or {})
        for key, value in (extras or {}).items():
            if key not in OWN_KEYS + LABEL_KEYS:
                kept[key] = value
            elif key in LABEL_KEYS or not was_predicted:  # not the label, but not to be lost either
                kept[f"input_{key}"] = value
    if frame.energy is not None:
        atoms.info["REF_energy"] = frame.energy
    if frame.forces is not None:
        atoms.arrays["REF_forces"] = frame.forces
    if frame.stress is not None:
        atoms.info["REF_stress"] = full_3x3_to_voigt_6_stress(frame.stress)
    return atoms
