"""Which of a frame's keys hold its labels."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers.units import LABEL_UNITS, OWN_STAMP, unit_key_subject
from mpi_train.errors import InputError

# By the word in the flag's name. Keys match in any case.
_PLAIN = {
    "energy": ("energy",),
    "forces": ("forces", "force"),
    "stress": ("stress", "stresses"),
    "virial": ("virial", "virials"),
}
_HINTS = {"energy": "energ", "forces": "forc", "stress": "stress", "virial": "virial"}
_NOT_LABELS = re.compile(
    "weight|unit|spread|std|err|var|max|norm|rms|mask|kinetic|fermi|cut|mag|input_|field"
    "|pred|model|mace|nep|gap|mattersim|(?<![a-z])(?:ml|dp)(?![a-z])"
)
# What people add to a label's name to say that it is the reference, and `energy` a model's.
_REFERENCE = (
    "dft|qm|ab_?initio|reference|true|target|vasp|qe|espresso|cp2k|abacus|aims|castep|gpaw|orca"
    "|pbe|pbesol|r2scan|scan|hse|hse06|b3lyp|ccsd|ccsdt"
)
_RIVALS = {
    kind: re.compile(rf"(?:{_REFERENCE})[-_.]?(?:{names})|(?:{names})[-_.]?(?:ref|{_REFERENCE})")
    for kind, names in ((kind, "|".join(plain)) for kind, plain in _PLAIN.items())
}
_LABEL_NAME = re.compile(r"(.*?)(?:(?:free_|total_)?energy|forces?|stress(?:es)?|virials?)(.*)")
SHADOWED = "info:"  # marks an ASE object's own key where its calculator has one of that name


def folded(key: str) -> str:
    return key.lower().removeprefix(SHADOWED)


def is_usual(key: str) -> bool:
    """Whether it would be read on its own, unlike dft_energy."""
    return any(folded(key).removeprefix("ref_") in names for names in _PLAIN.values())


def _is_relabelled(info: dict[str, Any]) -> bool:
    """`predict`'s stamp survives when ASE gives the frame new results, but then it is void."""
    if "predicted_energy" not in info:
        return False
    try:
        return abs(float(info["energy"]) - float(info["predicted_energy"])) > 1e-6
    except (KeyError, TypeError, ValueError):
        return False


@dataclass
class Choice:
    """The same for all frames with the same keys, so it is worked out once."""

    # By the word in the flag's name. Where several keys are listed, their values must agree.
    keys: dict[str, list[str]]
    spelling: dict[str, str]  # lower case: as in the frame, for every per-frame key
    predicted: bool  # by `predict`, whose output is in eV and Å whatever its input was in
    spent: set[str]  # not to be passed on among the other keys
    units: dict[str, str]  # quantity, or a key in lower case: the key that states its unit
    # Keys that may hold a label which is not read, with the flag's value that would read them.
    unread: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    siblings: list[str] = field(default_factory=list)  # taken since a flag names their like
    is_own: bool = False  # we wrote the labels, so the flags are meant for other files


class KeyChooser:
    def __init__(self, options: ReadOptions) -> None:
        self._asked = {
            kind: [key.strip() for key in flag.split(",")]
            for kind in _PLAIN
            if (flag := getattr(options, f"{kind}_key"))
        }
        self._found: set[str] = set()  # kinds whose flag has matched
        self._has_only_own: bool | None = None  # None before the first frame
        self._seen: dict[str, None] = {}  # keys, in order, for the message if one has not
        self._choices: dict[tuple[tuple[str, ...], tuple[str, ...]], Choice] = {}

    def choose(self, info: dict[str, Any], columns: tuple[str, ...]) -> Choice:
        keys = tuple(info)
        if _is_relabelled(info):
            keys = tuple(key for key in keys if key not in ("predicted_by", "predicted_energy"))
        choice = self._choices.get((keys, columns))
        if choice is None:
            if len(self._choices) >= 256:
                self._choices.clear()
            choice = self._choices[keys, columns] = self._choose(keys, columns)
        return choice

    def choose_fixed(self, info: dict[str, Any], columns: tuple[str, ...]) -> Choice:
        """For a format whose reader gives its labels the usual names, whatever the flags say."""
        keys = {kind: [kind] if kind in (*info, *columns) else [] for kind in _PLAIN}
        self.offer({kind: kind for kind in _PLAIN if keys[kind]})
        return Choice(keys, {}, False, set(), {})

    def offer(self, keys: dict[str, str]) -> None:
        """Note the labels of a format that has no keys to choose between."""
        self._remember(keys.values())
        self._has_only_own = False
        self._found.update(kind for kind, key in keys.items() if self._named(kind, (key,)))

    def check_flags_matched(self, data: str) -> None:
        for kind in self._asked:
            if kind in self._found or self._has_only_own:
                continue
            raise InputError(
                f"{data}: no frame has the {'column' if kind == 'forces' else 'key'}"
                f" {' or '.join(map(repr, self._asked[kind]))} that --{kind}_key names. The data"
                f" has {', '.join(map(repr, self._seen)) or 'no keys'}. Name one of those, or drop"
                " the flag."
            )

    def _remember(self, keys: Iterable[str]) -> None:
        for key in keys:
            if len(self._seen) < 40:
                self._seen[key[:60]] = None

    def _named(self, kind: str, present: tuple[str, ...]) -> list[str]:
        """The first key of the flag that is present, preferring its exact spelling."""
        for name in self._asked.get(kind, ()):
            if name in present:
                return [name]
            if matches := [key for key in present if folded(key) == name.lower()]:
                return matches
        return []

    def _choose(self, keys: tuple[str, ...], columns: tuple[str, ...]) -> Choice:
        self._remember(keys + columns)
        spelling = {key.lower(): key for key in keys}
        predicted = "predicted_by" in spelling
        units = {subject: key for key in keys if (subject := unit_key_subject(key))}
        choice = Choice({}, spelling, predicted, set(), units)
        present = {kind: columns if kind == "forces" else keys for kind in _PLAIN}
        named = {kind: self._named(kind, present[kind]) for kind in _PLAIN}
        self._found.update(kind for kind in _PLAIN if named[kind])
        if OWN_STAMP in keys:
            choice.is_own = all(is_usual(key) for found in named.values() for key in found)
            if not choice.is_own:  # labels were added later, and our units are not theirs
                choice.units = {name: key for name, key in units.items() if key not in LABEL_UNITS}
        self._has_only_own = choice.is_own and self._has_only_own is not False
        # Asking for the predicted energy asks for the forces and stress that go with it.
        distil = predicted and named["energy"] == ["energy"]
        families = [key for found in named.values() for key in found if not predicted]
        siblings = {kind: _siblings(kind, present[kind], families) for kind in _PLAIN}
        usual = {kind: _usual(kind, present[kind], predicted, distil) for kind in _PLAIN}
        has_tensor_sibling = bool(siblings["stress"] or siblings["virial"])
        for kind in _PLAIN:
            if kind in self._asked and (named[kind] or not choice.is_own):
                choice.keys[kind] = named[kind]
                if not named[kind] and usual[kind]:
                    both = ",".join([*self._asked[kind], usual[kind][0]])
                    choice.unread[kind] = [(usual[kind][0], both)]
            elif siblings[kind] or (kind in ("stress", "virial") and has_tensor_sibling):
                choice.keys[kind] = siblings[kind]
                choice.siblings += [key for key in siblings[kind] if key not in usual[kind]]
            else:
                choice.keys[kind] = usual[kind]

        for winner, loser in (("stress", "virial"), ("virial", "stress")):
            if named[winner] and loser not in self._asked:
                choice.keys[loser] = []
        choice.spent = {key for found in choice.keys.values() for key in found}
        if predicted:
            choice.spent |= {"energy", "forces", "stress", "force_spread", "predicted_energy"}
            return choice
        for kind, hint in _HINTS.items():
            is_tensor = kind in ("stress", "virial")
            if choice.keys[kind] or (is_tensor and choice.keys["stress"] + choice.keys["virial"]):
                choice.unread.pop(kind, None)
            elif kind not in choice.unread:
                likely = [k for k in present[kind] if hint in k.lower()]
                # Listed after the usual key, so that other files keep their labels.
                first = self._asked.get(kind, _PLAIN[kind][:1])
                choice.unread[kind] = [
                    (key, ",".join([*first, key[:60]]))
                    for key in likely
                    if not _NOT_LABELS.search(key.lower())
                ]
        return choice


def _usual(kind: str, present: tuple[str, ...], predicted: bool, distil: bool) -> list[str]:
    """The keys that give a label without any flag."""
    reference = tuple(f"ref_{name}" for name in _PLAIN[kind])
    names = reference if predicted else _PLAIN[kind] + reference
    if distil:
        names = () if kind == "virial" else (kind,)
    found = [key for key in present if folded(key) in names]
    if predicted:
        return found
    if kind == "energy" and not found:
        found = [key for key in present if folded(key) == "free_energy"]
    if found and not any(folded(key) in reference for key in found):
        found += [key for key in present if _RIVALS[kind].fullmatch(key.lower())]
    return found


def _siblings(kind: str, present: tuple[str, ...], named: list[str]) -> list[str]:
    """The keys that are spelled like a named one, as dft_forces is like dft_energy."""
    for key in named:
        if match := _LABEL_NAME.fullmatch(folded(key)):
            names = [f"{match[1]}{plain}{match[2]}" for plain in _PLAIN[kind]]
            if found := [other for other in present if folded(other) in names]:
                return found
    return []
