"""Which of a frame's keys hold its labels."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from mpi_train.config.reading import ReadOptions
from mpi_train.errors import InputError

# By the word in the flag's name. Keys match in any case.
_PLAIN = {
    "energy": ("energy",),
    "forces": ("forces", "force"),
    "stress": ("stress",),
    "virial": ("virial", "virials"),
}
_HINTS = {"energy": "energ", "forces": "forc", "stress": "stress", "virial": "virial"}
_NOT_LABELS = ("weight", "unit", "spread")
SHADOWED = "info:"  # marks an ASE object's own key where its calculator has one of that name


def folded(key: str) -> str:
    return key.lower().removeprefix(SHADOWED)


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
    warnings: list[str] = field(default_factory=list)


class KeyChooser:
    def __init__(self, options: ReadOptions) -> None:
        self._asked = {
            kind: [key.strip() for key in flag.split(",")]
            for kind in _PLAIN
            if (flag := getattr(options, f"{kind}_key"))
        }
        self._found: set[str] = set()  # kinds whose flag has matched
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

    def offer(self, keys: dict[str, str]) -> None:
        """Note the labels of a format that has no keys to choose between."""
        self._remember(keys.values())
        self._found.update(kind for kind, key in keys.items() if self._named(kind, (key,)))

    def check_flags_matched(self, data: str) -> None:
        for kind in self._asked:
            if kind in self._found:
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
        choice = Choice({}, spelling, predicted, set())
        # Asking for the predicted energy asks for the forces and stress that go with it.
        distil = predicted and self._named("energy", keys) == ["energy"]
        for kind, plain in _PLAIN.items():
            present = columns if kind == "forces" else keys
            reference = tuple(f"ref_{name}" for name in plain)
            usual = reference if predicted else plain + reference
            if distil:
                usual = () if kind == "virial" else (kind,)
            found = [key for key in present if folded(key) in usual]
            if kind == "energy" and not found and not predicted:
                found = [key for key in present if folded(key) == "free_energy"]
            if kind in self._asked:
                passed_over, found = found, self._named(kind, present)
                if found:
                    self._found.add(kind)
                elif passed_over:
                    both = ",".join([*self._asked[kind], passed_over[0]])
                    choice.warnings.append(
                        f"{passed_over[0]!r} is not read, since --{kind}_key names another key,"
                        f" which this frame lacks. To use either, pass --{kind}_key {both}."
                    )
            choice.keys[kind] = found

        for winner, loser in (("stress", "virial"), ("virial", "stress")):
            if winner in self._asked and choice.keys[winner] and loser not in self._asked:
                choice.keys[loser] = []
        choice.spent = {key for found in choice.keys.values() for key in found}
        if predicted:
            choice.spent |= {"energy", "forces", "stress", "force_spread", "predicted_energy"}
            if not choice.keys["energy"]:
                choice.warnings.append(
                    "the frame is stamped predicted_by, so its predictions are not taken for"
                    " labels. To train on them, pass --energy_key energy."
                )
        else:
            self._suggest_flags(choice, keys, columns)
        return choice

    def _suggest_flags(
        self, choice: Choice, keys: tuple[str, ...], columns: tuple[str, ...]
    ) -> None:
        has_tensor = bool(choice.keys["stress"] or choice.keys["virial"])
        for kind, hint in _HINTS.items():
            if choice.keys[kind] or kind in self._asked:
                continue
            if has_tensor and kind in ("stress", "virial"):
                continue
            likely = [
                key
                for key in (columns if kind == "forces" else keys)
                if hint in key.lower() and not any(word in key.lower() for word in _NOT_LABELS)
            ]
            if likely:
                choice.warnings.append(
                    f"no {kind} label is read, but the frame has"
                    f" {', '.join(repr(key[:60]) for key in likely[:5])}. If that is the label,"
                    f" name it with --{kind}_key."
                )
