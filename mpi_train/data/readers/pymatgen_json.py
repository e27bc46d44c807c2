"""JSON with pymatgen's structures and VASP's labels, as MatPES, MPtrj and mlearn are published.

Such files reach many gigabytes and have NaN in them, so `json` is given one entry at a time.
"""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.data import limits
from mpi_train.data.readers.keys import Choice
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report, quoted
from mpi_train.data.readers.stress import NOT_A_NUMBER, is_filler
from mpi_train.data.readers.text import read_text
from mpi_train.data.readers.units import stress_of_kbar, unit_factor
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    elements_of,
    floats_of,
    numbers_of,
    tensor_of,
)
from mpi_train.records import Frame, Origin

# MPtrj's other energies have the Materials Project's corrections, which no force belongs to.
_KEYS = {
    "energy": ("uncorrected_total_energy", "energy", "outputs.energy"),
    "forces": ("forces", "force", "outputs.forces"),
    "stress": ("stress", "outputs.virial_stress"),
}
_UNITS = {"energy": "eV", "forces": "eV/A", "stress": "kbar"}
_OUTPUTS = "outputs."  # where mlearn and maml have the labels
_IDENTIFIERS = ("matpes_id", "mp_id", "functional")
_SEPARATORS = re.compile(r"[\s,:]*")
_DEEPEST = 4


def read_pymatgen_json(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, index = str(path), 0
    try:
        with closing(read_text(path)) as pieces:
            for record in _records(_Values(pieces)):
                origin, index = Origin(name, index), index + 1
                with labeller.report.rejecting(origin):
                    yield _frame(record, origin, labeller)
        if not index:
            problem = "the JSON has no structure in the form of MatPES, MPtrj or ASE."
            raise Fault(None, f"{problem} Convert it to extended XYZ.")
    except Fault as fault:
        labeller.report.reject(Origin(name, index), fault)


class _Values:
    """A window on JSON text."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self._pieces, self._text, self._at = pieces, "", 0
        self._decoder = json.JSONDecoder()

    def peek(self) -> str:
        """The next character that is no separator, or nothing at the end."""
        while True:
            separators = _SEPARATORS.match(self._text, self._at)
            self._at = separators.end() if separators else self._at
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self) -> None:
        self._at += 1

    def take(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                if self._read_more():
                    continue
                problem = (
                    f"the JSON is cut off or damaged ({quoted(getattr(error, 'msg', error))})."
                )
                raise Fault(CUT_OFF, f"{problem} Copy the file again.") from None
            # A number may go on in the next piece.
            if len(self._text) - end > 2 or not self._read_more():
                self._at = end
                return value

    def _read_more(self) -> bool:
        """As much again as is waiting, so that a long entry is parsed only a few times."""
        waiting, parts, length = len(self._text) - self._at, [], 0
        if waiting > limits.MAX_RECORD_LENGTH:
            limit = limits.MAX_RECORD_LENGTH // limits.MIB
            problem = f"an entry is damaged, or longer than the limit of {limit} MiB."
            raise Fault(None, f"{problem} Write a list with one structure per entry.")
        for piece in self._pieces:
            parts.append(piece)
            length += len(piece)
            if length > min(waiting, limits.MAX_RECORD_LENGTH - waiting):
                break
        if length:
            self._text, self._at = "".join([self._text[self._at :], *parts]), 0
        return bool(length)


def _records(values: _Values) -> Iterator[dict[str, Any]]:
    """Of a list, of a mapping by name, or of one object after another."""
    while opener := values.peek():
        if opener not in "[{":
            raise Fault(CUT_OFF, f"{quoted(opener)} starts no JSON list or object. Correct it.")
        values.advance()
        own: dict[str, Any] = {}  # the object's members, in case it is a record itself
        while values.peek() != {"[": "]", "{": "}"}[opener]:
            key = str(values.take()) if opener == "{" else ""
            value = values.take()
            is_member = key == "structure" or _is_record(own)
            found = [] if is_member else list(_within(value, _DEEPEST))
            yield from found
            if not found and len(own) < 1000:
                own[key] = value
        values.advance()
        if _is_record(own):
            yield own


def _is_record(value: dict[str, Any]) -> bool:
    return "sites" in value or isinstance(value.get("structure"), dict)


def _within(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict) and _is_record(value):
        yield value
    elif depth and isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _within(part, depth - 1)


def _frame(record: dict[str, Any], origin: Origin, labeller: Labeller) -> Frame:
    try:
        frame = _structure(record.get("structure", record), origin)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"the structure is not in pymatgen's form ({quoted(repr(error))})."
        raise Fault("bad structure", f"{problem} Write it with Structure.as_dict().") from None
    values = _flattened(record)
    usual = {
        label: key
        for label, keys in _KEYS.items()
        if (key := next((key for key in keys if key in values), None))
    }
    flags = (getattr(labeller.options, f"{kind}_key") or "" for kind in (*_KEYS, "virial"))
    named = {key.strip() for flag in flags for key in flag.split(",")} - set(usual.values())
    if usual and named.isdisjoint(values):
        _read_usual_labels(frame, values, usual, labeller.report)
        labeller.label_fixed(frame, usual)
        labeller.keys.offer({label: key.removeprefix(_OUTPUTS) for label, key in usual.items()})
        _doubt_the_rest(frame, values, usual, labeller)
    else:
        _read_own_labels(frame, values, usual, labeller)
    if not frame.pbc.any():  # a crystal's charge is only the sum of its oxidation states
        for quantity in ("charge", "spin_multiplicity"):
            if isinstance(value := record.get("structure", record).get(quantity), int | float):
                labeller.levels.note_state(frame, quantity, value)
    names = {key: record[key] for key in _IDENTIFIERS if isinstance(record.get(key), str)}
    if "functional" in names:
        labeller.levels.assign(frame, {"the functional": names["functional"][:60]})
    if labeller.keep_extras:
        frame.info = names
    return frame


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """With the members of its objects under names such as outputs.energy."""
    values: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict) and key not in ("structure", "lattice") and not _is_array(value):
            values |= {f"{key}.{name}": own for name, own in value.items()}
        elif key not in ("structure", "lattice", "sites"):
            values[key] = value
    return {
        k: own["data"] if _is_array(own) else own for k, own in values.items() if own is not None
    }


def _is_array(value: Any) -> bool:
    """NumPy's, as pymatgen's encoder writes it."""
    return isinstance(value, dict) and value.get("@module") == "numpy" and "data" in value


def _doubt_the_rest(
    frame: Frame, values: dict[str, Any], usual: dict[str, str], labeller: Labeller
) -> None:
    """Keys that would otherwise be passed over: other units, and labels of other names."""
    for label, key in usual.items():
        unit = values.get(f"{label}_unit")
        if unit and unit_factor(label, str(unit)) != unit_factor(label, _UNITS[label]):
            cause = f"{label}_unit is {quoted(unit)}, but {key!r} is read in {_UNITS[label]}."
            mend = f"Give that key another name, and name it with --{label}_key."
            labeller.report.doubt_label(frame, label, "units", cause, mend)
    if len(usual) == len(_KEYS):
        return
    found, nothing = _choice(values, usual, labeller)[0], labeller.keys.choose_fixed({}, ())
    for kind, keys in found.keys.items():
        if kind.replace("virial", "stress") not in usual:
            nothing.unread[kind] = [(key, key) for key in keys] or found.unread.get(kind, [])
    labeller.label(frame, nothing, values, lambda key: floats_of(values[key], key), True)


def _choice(
    values: dict[str, Any], usual: dict[str, str], labeller: Labeller
) -> tuple[Choice, dict[str, Any]]:
    """As extended XYZ's keys are chosen. Also gives the values that are not per atom."""
    columns = tuple(key for key in values if "forc" in key.lower())
    info = {key: values[key] for key in values if key not in (*columns, usual.get("stress"))}
    return labeller.keys.choose(info, columns), info


def _read_usual_labels(
    frame: Frame, values: dict[str, Any], keys: dict[str, str], report: Report
) -> None:
    """In VASP's units and sign."""
    for label, key in keys.items():
        with report.reading(frame, label):
            if label == "energy":
                frame.energy = numbers_of(values[key], key, (1,))[0]
            elif label == "forces":
                frame.forces = floats_of(values[key], key)
                if frame.forces.shape != frame.positions.shape:
                    raise Fault(BAD_SHAPE, f"{key} is not 3 numbers an atom. Correct it.")
            elif is_filler(str(values[key])):
                report.drop(frame, label, NOT_A_NUMBER)
            else:
                kbar = np.array(numbers_of(values[key], key, (6, 9)))
                order = "vasp" if key.startswith(_OUTPUTS) else "voigt"
                tensor = tensor_of(kbar, order) if len(kbar) == 6 else kbar.reshape(3, 3)
                frame.stress = stress_of_kbar(tensor)


def _read_own_labels(
    frame: Frame, values: dict[str, Any], usual: dict[str, str], labeller: Labeller
) -> None:
    """Under the user's names, for which the flags and defaults of extended XYZ hold."""
    choice, info = _choice(values, usual, labeller)
    labeller.label(frame, choice, info, lambda key: floats_of(values[key], key))
    missing = {label: key for label, key in usual.items() if getattr(frame, label) is None}
    _read_usual_labels(frame, values, missing, labeller.report)
    for label, key in missing.items():
        labeller.report.count_key(label, key)


def _structure(structure: dict[str, Any], origin: Origin) -> Frame:
    sites, lattice = structure["sites"], structure.get("lattice")
    check_atom_count(len(sites))
    for site in sites:
        if len(site["species"]) != 1 or float(site["species"][0].get("occu", 1)) != 1:
            raise Fault("disordered", "a site is partly occupied. Give an ordered structure.")
    numbers = elements_of([site["species"][0]["element"].strip() for site in sites])
    key = "abc" if lattice and "abc" in sites[0] else "xyz"
    positions = floats_of([site[key] for site in sites], key).reshape(len(sites), 3)
    if not lattice:
        return Frame(numbers, positions, np.zeros((3, 3)), np.zeros(3, bool), origin)
    cell = floats_of(lattice["matrix"], "the lattice").reshape(3, 3)
    pbc = np.array(lattice.get("pbc", [True] * 3), bool).reshape(3)
    return Frame(numbers, positions @ cell if key == "abc" else positions, cell, pbc, origin)
