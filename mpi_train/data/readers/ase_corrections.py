"""Where ASE's reader of a format guesses, or departs from the format's definition."""

import io
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ase.data import atomic_masses
from ase.units import Bohr, Hartree

from mpi_train.data.readers import structure_files
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.text import Lines, count_marks, first_text, read_text
from mpi_train.data.readers.values import number_of
from mpi_train.records import Frame

DUMP, N2P2, PICKLE, PDB = "lammps-dump-text", "runnerdata", "pickle", "proteindatabank"
# Formats in which the user chose the units. Every other one fixes its own.
OPEN_UNITS = ("traj", "db", "json", "aselmdb", PICKLE, DUMP, N2P2)
LATER_PART = "a job or a list that follows the first of its file is read"
_DUMP_UNITS = {"metal": ("A", "eV/A"), "real": ("A", "kcal/mol/A"), "electron": ("Bohr", "Ha/Bohr")}
# In a DFT code's output: settings that shift its energies, and the charge and spin.
_SETTINGS = {
    "gaussian-out": re.compile(
        r"SCF Done: +E\((?:RO|R|U)?(?P<functional>[^)]+)\)"
        r"|Standard basis: (?P<basis>\S+)"
        r"|Charge = *(?P<charge>-?\d+) Multiplicity = *(?P<multiplicity>\d+)$"
    ),
    "aims-output": re.compile(r"xc +(?P<functional>\w+)"),
    "orca-output": re.compile(
        r"Total Charge +Charge +\.+ +(?P<charge>-?\d+)"
        r"|Multiplicity +Mult +\.+ +(?P<multiplicity>\d+)"
    ),
}
_GAUSSIAN_SUMMARY = re.compile(r"\n ?1[\\|]1[\\|](?:GINC|UNPC).*(?:\n.+)*")


class Corrections:
    """For the frames of one file."""

    def __init__(self, path: Path, kind: str, labeller: Labeller) -> None:
        self._kind, self._labeller = kind, labeller
        self._start = first_text(path) if kind in (DUMP, "xsf", PDB) else ""
        self._settings = _settings(path, kind)
        self._has_other_axes = self._has_failed = self._is_later_part = False
        if kind == "gaussian-out":
            marks = (b"Input orientation:", b"Z-Matrix orientation:", b"-- run terminated")
            *orientations, failures = count_marks(path, marks)
            self._has_other_axes, self._has_failed = not any(orientations), failures > 0
        if kind == "lammps-dump-binary":
            problem = "a binary LAMMPS dump does not say what its columns are."
            raise Fault(None, f"{problem} Write a text dump with the column element.")
        options, needs = labeller.options, labeller.report.needs
        if kind == N2P2 and (not options.length_unit or (needs.labels and not options.energy_unit)):
            raise Fault(
                None,
                "the input.data of n2p2 and RuNNer does not fix its units. Give them, as in"
                " --length_unit A --energy_unit eV, or --length_unit Bohr --energy_unit Hartree.",
            )

    def images(self, path: Path) -> Iterator[Any]:
        import ase.io

        from mpi_train.data.readers.pickles import unpickled_lists  # both are slow to import

        arguments: dict[str, Any] = {"parallel": False, "do_not_split_by_at_sign": True}
        if self._kind == N2P2:
            from ase.io.runner.runneratoms import Units

            arguments["input_units"] = Units.ASE  # as they stand, for the flags to convert

        def read(source: Any) -> Iterator[Any]:
            return ase.io.iread(source, ":", self._kind, **arguments)

        if self._kind == PICKLE:
            parts: Iterable[Iterable[Any]] = unpickled_lists(path)
        elif self._kind == "cif":
            parts = [structure_files.cif_structures(path)]
        elif self._kind == "vasp":
            parts = [read(structure_files.poscar_with_symbols(path))]
        elif self._kind == "gaussian-out":
            # ASE stops at the first job's summary, though the forces may come from a later job.
            jobs = _GAUSSIAN_SUMMARY.split("".join(read_text(path)))
            parts = (read(io.StringIO(job)) for job in jobs if " orientation:" in job)
        else:
            parts = [read(str(path.absolute()))]
        for part in parts:
            yield from part
            self._is_later_part = True

    def correct_atoms(self, atoms: Any) -> None:
        """Before the labels are read."""
        kind, results = self._kind, getattr(atoms.calc, "results", {})
        if kind in (DUMP, "lammps-data"):
            self._name_elements(atoms)
        if kind in (PDB, "gromacs"):
            has_elements = re.search(r"^(?:ATOM  |HETATM).{70} ?[A-Za-z]", self._start, re.M)
            structure_files.check_named_atoms(atoms, bool(has_elements))
        if kind == DUMP:
            results.pop("energy", None)  # a dump has none, and ASE makes up a zero
            if style := re.match(r"ITEM: UNITS\s+(\w+)", self._start):
                length, force = _DUMP_UNITS.get(style[1], (style[1], style[1]))
                atoms.info |= {"length_unit": length, "forces_unit": force}
        elif kind == "qbox":  # ASE leaves its atomic units as they are
            atoms.set_cell(atoms.cell * Bohr, scale_atoms=True)
            results["energy"] *= Hartree
            results["forces"] = results["forces"] * (Hartree / Bohr)
        elif kind == "xsf" and (energy := re.match(r"# total energy *= *(\S+) *eV", self._start)):
            # ænet's dialect, whose forces are in eV/Å where XSF's own are in Hartree/Å.
            results["forces"] = results["forces"] / Hartree if "forces" in results else None
            atoms.info["energy"] = number_of(energy[1], "the total energy")

    def correct_labels(self, frame: Frame, atoms: Any) -> None:
        kind, labeller, report = self._kind, self._labeller, self._labeller.report
        frame.remarks += (LATER_PART,) * self._is_later_part
        has_no_unit = not (labeller.options.forces_unit or "forces_unit" in atoms.info)
        if kind == DUMP and frame.forces is not None and has_no_unit:
            cause = "the LAMMPS dump does not state its units, and its forces are taken as eV/Å."
            mend = "Give --forces_unit: eV/A for units metal, or kcal/mol/A for units real."
            report.doubt_label(frame, "forces", "units", cause, mend)
        elif kind == N2P2 and not labeller.options.energy_unit:
            for label in ("energy", "forces"):
                report.drop(frame, label, "as n2p2's format has no units: give --energy_unit")
        elif kind == "qbox" and frame.stress is not None:
            report.drop(frame, "stress", "which ASE does not convert from Qbox's convention")
        elif kind == "res" and atoms.info.get("pressure"):
            report.drop(frame, "energy", "which is an enthalpy")
        elif self._has_failed and frame.forces is None:
            report.discard(frame, "Gaussian step whose SCF did not converge")
        elif self._has_other_axes and frame.forces is not None:
            with report.reading(frame, "forces"):
                raise Fault(
                    None,
                    "Gaussian gives its forces in the input's axes, but this log has the positions"
                    " only in the standard orientation. Run it with Geom=PrintInputOrient or"
                    " NoSymm.",
                )
        elif kind in _SETTINGS and frame.energy is None and frame.forces is None:
            report.discard(frame, "step with no self-consistent energy, such as a band run's")
        states = {key: self._settings.get(key) for key in ("charge", "multiplicity")}
        level = {f"the {k}": value for k, value in self._settings.items() if k not in states}
        labeller.levels.assign(frame, level)
        for quantity, value in states.items():
            if value is not None:
                labeller.levels.note_state(frame, quantity, float(value))

    def _name_elements(self, atoms: Any) -> None:
        """ASE takes type 1 for hydrogen, or the element whose mass is nearest, however far."""
        columns = re.search(r"ITEM: ATOMS(.*)", self._start)
        if columns and "element" in columns[1].split():
            return
        is_natural = abs(atoms.get_masses() - atomic_masses[atoms.numbers]).max() < 0.03
        if atoms.has("masses") and is_natural and not self._labeller.options.type_map:
            return
        types = atoms.arrays.get("type", atoms.numbers)
        alternative = ", or write LAMMPS's column element into the dump" * (self._kind == DUMP)
        atoms.numbers = self._labeller.elements_of_types(types, 1, alternative)


def _settings(path: Path, kind: str) -> dict[str, str]:
    """Those with one value throughout the file."""
    found: dict[str, set[str]] = {}
    if kind not in _SETTINGS:
        return {}
    with Lines(path) as lines:
        for text, _ in lines:
            if match := _SETTINGS[kind].match(text):
                for name, value in match.groupdict().items():
                    found.setdefault(name, set()).update([value[:60]] if value else [])
    return {name: values.pop() for name, values in found.items() if len(values) == 1}
