"""Turning `pair_style mpi_train` and its `pair_coeff` into commands that LAMMPS knows."""

from collections.abc import Callable, Sequence

import numpy as np
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from mpi_train.config.accept import Doubts
from mpi_train.errors import InputError
from mpi_train.inference.pieces import DomainPredictor
from mpi_train.model.record import require_seen_elements
from mpi_train.records import Integers
from mpi_train.workflows.lammps.engine import Engine
from mpi_train.workflows.lammps.pair_style import STYLE, PairStyle
from mpi_train.workflows.lammps.rules import EXCLUDES, RUNS, SETTINGS, Rules
from mpi_train.workflows.lammps.syntax import Command, unquoted, without_comment, words_of

USUAL_CUTOFF = 5.0  # Å, until pair_coeff names the model
MARK = "mpi_train"  # an empty group, by which a restart file shows that it needs the model
PAIR_COMMANDS = frozenset({"pair_style", "pair_coeff", "pair_modify"})
# The commands whose words are read here, and so must have their variables filled in.
READ_COMMANDS = RUNS | SETTINGS | PAIR_COMMANDS
READ_COMMANDS |= {"clear", "read_restart", "replicate", "thermo_modify", "write_data"}
NOT_WITHIN_A_RUN = PAIR_COMMANDS | {"jump", "include", "clear"}
MASS_TOLERANCE = 0.002  # relative; less than lies between Co and Ni
LIGHTEST, HEAVIEST = 0.9, 300.0  # u. Beyond, as with the 1e-20 of static runs, no atom is meant.
ISOTOPE_RANGE = (2.1, 0.04)  # u, and a share of the element's mass: from tritium to tin 112


class Translator:
    """Runs commands, with the model as `pair_style mpi_train`. `load` finds it. Collective."""

    def __init__(
        self, engine: Engine, load: Callable[[str], DomainPredictor], doubts: Doubts
    ) -> None:
        self.engine, self.load, self.doubts = engine, load, doubts
        self.rules = Rules(engine.is_pair_style)
        self._style: PairStyle | None = None  # the one in force, if it names the model
        self._other_lines: list[str] = []  # pair_coeff and pair_modify since then
        self._has_model = False
        self._numbers: Integers = np.zeros(0, np.int64)  # by atom type, which counts from 1
        self._lacks_pair_lines = False  # after reading a restart that was written with the model

    def execute(self, command: Command) -> None:
        words = words_of(command.text)
        if words:
            self.rules.note(list(map(unquoted, words)), command.place, bool(self._style))
        if not words or words[0] not in READ_COMMANDS:
            return self.engine.command(command.text)
        name = words[0]
        if name == "pair_style":
            return self._pair_style(words)
        if name == "pair_coeff" and self._style and _is_for_the_model(self._style, words):
            return self._pair_coeff(self._style, words)
        if name in RUNS:
            self._check_run(words, command.place)
        if name in ("clear", "read_restart"):
            self._drop_model(keep_style=name == "read_restart")
        if self._style and (place := _place_of_sub_style(words)):
            words = self._style.renamed(words, place, self.engine.styles(USUAL_CUTOFF))
        text = " ".join(self.engine.prepare(words))
        self.engine.command(text)
        if self._style and name in PAIR_COMMANDS:
            self._other_lines.append(text)
        if name in ("clear", "read_restart"):
            self._lacks_pair_lines = self._has_mark()
            if self._lacks_pair_lines and self.engine.is_pair_style:
                self.engine.command("pair_style none")  # the file has only the names of ours

    def check_formulas(self, command: Command) -> None:
        """Before their values take their place."""
        if self._style:
            self.rules.check_formulas(without_comment(command.text))

    def _pair_style(self, words: list[str]) -> None:
        self._drop_model(keep_style=False)
        self._lacks_pair_lines = False
        if self._has_mark():
            self.engine.command(f"group {MARK} delete")
        if STYLE not in words:
            return self.engine.command(" ".join(words))
        style = PairStyle(words, lambda name: self.engine.call("has_style", "pair", name))
        self.rules.require_no_obstacle()
        self._style = style
        self._declare(style, USUAL_CUTOFF)

    def _declare(self, style: PairStyle, cutoff: float) -> None:
        # LAMMPS would keep a style of the same name, with its old cutoff.
        self.engine.command("pair_style none")
        self.engine.command(" ".join(style.declaration(self.engine.styles(cutoff))))
        for line in self._other_lines:
            self.engine.command(line)

    def _pair_coeff(self, style: PairStyle, words: list[str]) -> None:
        engine = self.engine
        self._check_box()
        types = engine.call("extract_setting", "ntypes")
        given = [unquoted(word) for word in words[4 if style.hybrid else 3 :]]
        if words[1:3] != ["*", "*"] or len(given) != 1 + types:
            raise InputError(f"{style.usage} There are {types} types.")
        predictor = self.load(given[0])
        self._numbers = self._numbers_of(given[1:], predictor)
        self._declare(style, predictor.cutoff)
        for line in style.coefficients(engine.styles(predictor.cutoff), types):
            engine.command(" ".join(line))
        engine.use(predictor, self._numbers, style.factor)
        engine.command(f"group {MARK} empty")
        self._has_model, self._lacks_pair_lines = True, False

    def _check_box(self) -> None:
        if not self.engine.call("extract_setting", "box_exist"):
            raise InputError("pair_coeff must follow read_data, read_restart or create_box.")
        if (units := self.engine.call("extract_global", "units")) != "metal":
            raise InputError(
                f"`units {units}` cannot be used with pair_style {STYLE}. The model works in eV "
                "and Å, so write `units metal`."
            )
        if self.engine.call("extract_setting", "dimension") != 3:
            raise InputError(
                f"`dimension 2` cannot be used with pair_style {STYLE}. Give a sheet a box in "
                "three dimensions, with vacuum around it."
            )

    def _numbers_of(self, elements: list[str], predictor: DomainPredictor) -> Integers:
        """By atom type, which counts from 1."""
        model = predictor.model
        for element in elements:
            if element == "NULL":
                raise InputError(f"NULL cannot be used with pair_style {STYLE}. {EXCLUDES}")
            if not 1 <= atomic_numbers.get(element, 0) <= model.shape.max_z:
                raise InputError(
                    f"{element!r} is not the symbol of an element from H to "
                    f"{chemical_symbols[model.shape.max_z]}, which are all that the model knows."
                )
        numbers = np.array([atomic_numbers[element] for element in elements])
        require_seen_elements(model.record, numbers, "pair_coeff", self.doubts)
        return np.concatenate([[0], numbers])

    def _check_run(self, words: list[str], place: str) -> None:
        if self._lacks_pair_lines:
            raise InputError(
                f"The restart file was written with pair_style {STYLE}, which it does not store. "
                "Repeat the pair_style and pair_coeff lines after read_restart."
            )
        if self._style and not self._has_model:
            raise InputError(f"pair_style {STYLE} has no model yet. {self._style.usage}")
        if self._style and not self.rules.keeps_bonded_pairs and self._has_bond_types():
            raise InputError(
                f"With bond types, pair_style {STYLE} needs `special_bonds lj/coul 1 1 1`, after "
                f"any read_restart. {EXCLUDES}"
            )
        if self._has_model:
            check_masses(self._numbers[1:], self.engine.masses(), self.doubts)
        if words[0] == "run" and "every" in words:
            for text in words[words.index("every") + 2 :]:
                self._check_within_run(words_of(unquoted(text)), place)

    def _check_within_run(self, words: list[str], place: str) -> None:
        """LAMMPS carries these commands out by itself."""
        if words and (words[0] in NOT_WITHIN_A_RUN or not self.engine.is_prepared_for(words)):
            raise InputError(f"`run ... every` cannot carry out `{words[0]}` here. Write a loop.")
        if words[:1] == ["if"]:
            for text in words[3:]:
                self._check_within_run(words_of(unquoted(text)), place)
        elif words:
            self.rules.note(list(map(unquoted, words)), place, bool(self._style))

    def _drop_model(self, keep_style: bool) -> None:
        if not keep_style:
            self._style, self._other_lines = None, []
        self._has_model = False
        self.engine.use(None, np.zeros(0, np.int64))

    def _has_mark(self) -> bool:
        return self.engine.call("has_id", "group", MARK)

    def _has_bond_types(self) -> bool:
        """A fix may bring the first bond, and `delete_bonds` leaves the pairs hidden."""
        return self.engine.call("extract_setting", "nbondtypes") > 0


def _is_for_the_model(style: PairStyle, words: list[str]) -> bool:
    """Of a `pair_coeff` line."""
    if style.hybrid and words[3:4] == ["none"]:
        raise InputError(f"`pair_coeff ... none` cannot be used with {STYLE}. {EXCLUDES}")
    return not style.hybrid or words[3:4] == [STYLE]


def _place_of_sub_style(words: list[str]) -> int | None:
    """Of the word by which a command names one."""
    match words:
        case ["pair_modify", "pair", _, *_]:
            return 2
        case ["pair_coeff", _, _, _, *_]:
            return 3
        case ["compute", _, _, "pair", _, *_]:
            return 4
        case ["compute", _, _, "pressure", _, *terms] if "pair/hybrid" in terms[:-1]:
            return words.index("pair/hybrid") + 1
    return None


def check_masses(numbers: Integers, masses: Sequence[float], doubts: Doubts) -> None:
    """Refuses `masses` that belie the elements. They are by type, in u; empty if by atom."""
    causes = [
        f"Atom type {kind} is named {chemical_symbols[number]} ({atomic_masses[number]:.5g} u), "
        f"but its mass of {mass:g} u is {whose}."
        for kind, (number, mass) in enumerate(zip(numbers, masses, strict=False), 1)
        if (whose := _contradiction(number, mass))
    ]
    if causes:
        mend = "Give the elements in the order of the types, or correct the masses with `mass`."
        doubts.refuse("masses", " ".join(causes), mend)


def _contradiction(number: int, mass: float) -> str | None:
    """An isotope's mass is none, unless it is also another element's."""
    is_near = np.isclose(mass, atomic_masses, rtol=MASS_TOLERANCE) | (mass == atomic_masses.round())
    is_near[0] = False  # ASE's dummy element
    if is_near[number] or not LIGHTEST <= mass <= HEAVIEST:
        return None
    if is_near.any():
        return f"that of {' or '.join(chemical_symbols[z] for z in np.flatnonzero(is_near))}"
    is_isotope = np.isclose(mass, atomic_masses[number], ISOTOPE_RANGE[1], ISOTOPE_RANGE[0])
    return None if is_isotope else "far from that"
