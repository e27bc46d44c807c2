"""The labels of one CP2K step, and whether they belong to its atoms alone."""

import re
from functools import cached_property

import numpy as np
from ase.units import Hartree

from mpi_train.data.readers.cp2k_header import FIELD, RESTRAINT, Cp2kRun
from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.cp2k_log import Evaluation, Table
from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.sanity import mask_fixed_atoms
from mpi_train.data.readers.stress import NOT_A_NUMBER, is_filler
from mpi_train.data.readers.values import BAD_SHAPE, number_of, table_of
from mpi_train.records import Flags, Floats, Frame

CP2K_KEYS = {"energy": "E", "forces": "forces", "stress": "stress"}
UNCONVERGED = "CP2K step whose SCF run did not converge"
# Sections that leave no trace in the output.
_SILENT_BIASES = {
    "FORCE_EVAL/EXTERNAL_POTENTIAL": "the input's EXTERNAL_POTENTIAL",
    "FORCE_EVAL/DFT/EXTERNAL_POTENTIAL": "the input's EXTERNAL_POTENTIAL",
    "FORCE_EVAL/RESCALE_FORCES": "the input's RESCALE_FORCES",
}
_FIELDS = ("FORCE_EVAL/DFT/EFIELD", "FORCE_EVAL/DFT/PERIODIC_EFIELD")
_CONSTRAINTS = ("COLLECTIVE", "FIXED_ATOMS", "G3X3", "G4X6", "HBONDS")
_DFT_PROGRAMS = ("QS", "QUICKSTEP", "SIRIUS", "PWDFT", "")
_INTEGER = re.compile(r"[-+]?[0-9]{1,6}")
_LEAST_BIAS = 2e-6  # Hartree per atom. The pass for the forces moves the energy by less.
_NET_FORCE = 1e-3  # eV/Å, along an axis on which symmetry cancels no force


def forces_of(table: Table, atoms: int) -> Floats:
    if len(table.rows) != atoms:
        problem = f"the output has forces on {len(table.rows)} of the atoms."
        raise Fault(BAD_SHAPE, f"{problem} It is cut off, or of another run.")
    return table_of(table.rows, 3, "the forces") * factor_of("forces", table.unit)


class StepLabeller:
    """For the steps of one run, with its header and its input where they are at hand."""

    def __init__(self, run: Cp2kRun | None, stated: Cp2kInput, labeller: Labeller) -> None:
        self._run, self._stated, self._labeller = run, stated, labeller
        self._report = labeller.report
        self._fixed: Flags = np.zeros((0, 3), dtype=bool)
        self._stated_program = stated.root.at("FORCE_EVAL").text("METHOD")
        # Its hills and walls are in the trajectory's labels, but not in the output's forces.
        is_stated = bool(stated.root.every("MOTION/FREE_ENERGY/METADYN"))
        self._has_metadynamics = run.has_metadynamics if run else is_stated

    def set_printed(self, frame: Frame, step: Evaluation) -> None:
        """The labels that the output has."""
        report = self._report
        with report.reading(frame, "energy"):
            frame.energy = step.energy
            if self._has_metadynamics and step.scf_energy:
                frame.energy = number_of(step.scf_energy, "the energy") * Hartree
        if table := step.tables.get("forces"):
            with report.reading(frame, "forces"):
                frame.forces = forces_of(table, len(frame.numbers))
        if (table := step.tables.get("stress")) and frame.pbc.any():
            with report.reading(frame, "stress"):
                self._set_stress(frame, table)

    def finish(self, frame: Frame, step: Evaluation | None) -> None:
        """Leave out what is no label, and account for the rest."""
        report, run = self._report, self._run
        is_ghost = self._ghosts(len(frame.numbers))
        if step and not step.is_converged:
            report.discard(frame, UNCONVERGED)
        elif cause := self._cause_of_no_label(frame, step, is_ghost):
            report.discard(frame, f"CP2K step {cause}")
        if frame.forces is not None:
            self._mask_fixed_atoms(frame, frame.forces)
        if is_ghost is not None and is_ghost.any() and not is_ghost.all():
            report.leave_out(frame.origin.path, "only a ghost atom", int(is_ghost.sum()))
            for name in ("numbers", "positions", "forces", "masked"):
                if (values := getattr(frame, name)) is not None:
                    setattr(frame, name, values[~is_ghost])
        self._labeller.label_fixed(frame, CP2K_KEYS)
        self._labeller.levels.assign(frame, run.settings if run else {})
        for quantity, value in self._states.items():
            self._labeller.levels.note_state(frame, quantity, value)

    def _set_stress(self, frame: Frame, table: Table) -> None:
        if is_filler(" ".join(table.rows)):
            return self._report.drop(frame, "stress", NOT_A_NUMBER)
        pressure = table_of(table.rows, 3, "the stress") * factor_of("stress", table.unit)
        if table.is_numerical and not pressure[~np.eye(3, dtype=bool)].any():
            reason = "whose shear STRESS_TENSOR DIAGONAL_NUMERICAL does not compute"
            return self._report.drop(frame, "stress", reason)
        frame.stress = -(pressure + pressure.T) / 2

    def _cause_of_no_label(
        self, frame: Frame, step: Evaluation | None, is_ghost: Flags | None
    ) -> str | None:
        program = step.program if step else self._stated_program
        if program.upper() not in _DFT_PROGRAMS:
            return f"of the METHOD {program[:20]}, which is not DFT for all atoms"
        if step and frame.energy == 0:
            return "that was not computed (EVAL in REFTRAJ)"
        if self._bias:
            return f"whose labels include {self._bias}"
        if is_ghost is None:
            return "with GHOST atoms that no file points out (PRINT_LEVEL MEDIUM does)"
        if self._has_metadynamics:
            if step and step.scf_energy and "forces" in step.tables:
                return None
            return "of metadynamics, without the unbiased forces of FORCE_EVAL/PRINT/FORCES"
        if step and step.scf_energy and "correlation" not in step.run.features and frame.energy:
            gap = abs(frame.energy / Hartree - number_of(step.scf_energy, "the SCF energy"))
            if gap > len(frame.numbers) * max(_LEAST_BIAS, step.run.eps_scf / 10):
                return "whose energy is not its SCF run's, as with an EXTERNAL_POTENTIAL"
        return None

    @cached_property
    def _bias(self) -> str:
        root = self._stated.root
        biases = [what for path, what in _SILENT_BIASES.items() if root.every(path)]
        if self._run:
            biases.append(self._run.bias)
        else:
            restraints = (f"MOTION/CONSTRAINT/{name}/RESTRAINT" for name in _CONSTRAINTS)
            biases += [RESTRAINT] * any(map(root.every, restraints))
            biases += [FIELD] * any(map(root.every, _FIELDS))
        return next(iter(biases), "")

    @cached_property
    def _states(self) -> dict[str, float]:
        if self._run and self._run.states:
            return self._run.states
        dft = self._stated.root.at("FORCE_EVAL/DFT")
        texts = {"charge": dft.text("CHARGE") or "0" * bool(dft.lines or dft.parts)}
        texts["multiplicity"] = dft.text("MULTIPLICITY", "MULTIP").lstrip("0")  # 0 is the default
        return {name: int(text) for name, text in texts.items() if _INTEGER.fullmatch(text)}

    @cached_property
    def _stated_ghosts(self) -> Flags | None:
        """[atoms of the input]. None if no kind is a ghost."""
        kinds = self._stated.kinds()
        keywords = ("GHOST", "FLOATING_BASIS_CENTER")
        if not (ghosts := {name for name in kinds if any(map(kinds[name].is_on, keywords))}):
            return None
        return np.array([name in ghosts for name in self._stated.kinds_of_atoms()], dtype=bool)

    def _ghosts(self, atoms: int) -> Flags | None:
        """[atoms]. None if there may be some, but no file says which."""
        if self._run and (listed := self._run.atoms) and len(listed.numbers) == atoms:
            return listed.is_ghost
        if (stated := self._stated_ghosts) is None:
            return np.zeros(atoms, dtype=bool)
        return stated if len(stated) == atoms else None

    def _mask_fixed_atoms(self, frame: Frame, forces: Floats) -> None:
        """CP2K zeroes their forces. A zero of symmetry leaves no net force along its axis."""
        if len(self._fixed) != len(forces):
            self._fixed = self._stated.fixed(len(forces))
        is_fixed = (forces == 0) & (self._fixed | (np.abs(forces.sum(axis=0)) > _NET_FORCE))
        mask_fixed_atoms(frame, ~is_fixed)
