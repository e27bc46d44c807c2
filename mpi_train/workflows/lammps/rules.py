"""Commands that cannot see the model, or that mean something else to it."""

import itertools
import re

from mpi_train.errors import InputError
from mpi_train.workflows.lammps.syntax import formulas_in

FIX_ID = "mpi_train"
RUNS = frozenset(
    {"run", "minimize", "rerun", "neb", "temper", "temper/npt", "prd", "tad", "hyper"}
    | {"dynamical_matrix", "third_order"}
)
SETTINGS = frozenset(
    {"compute", "uncompute", "fix", "unfix", "fix_modify", "neigh_modify", "special_bonds"}
    | {"thermo_style", "run_style", "pair_modify", "pair_write"}
)

NO_PAIRS = "It needs the energy or force of single pairs, and the model has none."
NO_FLUX = (
    "An atom's energy depends on atoms beyond its neighbours, so per-atom stresses do not give the "
    "model's heat flux. For a thermal conductivity, use fix ehex or fix thermal/conductivity."
)
EXCLUDES = "The model must see all atoms within its cutoff."
AS_A_FIX = "This LAMMPS takes the model as a fix, which {}. A LAMMPS with ML-IAP and Python can."
UNSEEN = AS_A_FIX.format("that command cannot see")
NO_PAIR_ENERGY = AS_A_FIX.format("counts in `pe` but not in `epair` or `evdwl`, so use `pe`")
NO_PAIR_TERM = AS_A_FIX.format("cannot be told from fixes, so name both `pair` and `fix`, or none")

COMPUTES = {
    r"heat/flux|centroid/stress/atom": NO_FLUX,
    r".*/tally|group/group|pair/local|pressure/cylinder": NO_PAIRS,
    r"stress/(mop.*|cartesian|cylinder|spherical)": NO_PAIRS,
}
# Only where the model is a fix. These call the pair style themselves, or read its results.
UNSEEING_COMPUTES = frozenset({"pair", "born/matrix", "fep", "fep/ta", "ti", "pressure/alchemy"})
UNSEEING_FIXES = frozenset(
    {"widom", "sgcmc", "hmc", "mol/swap", "neighbor/swap", "bond/swap", "charge/regulation"}
    | {"numdiff", "numdiff/virial", "pair"}
)
UNSEEING_COMMANDS = RUNS - {"run", "minimize", "rerun"}
COMPUTES_WITH_TERMS = {"pe": 4, "pe/atom": 4, "pressure": 5, "stress/atom": 5}  # where they begin
PAIR_ENERGY = r"(?<![\w{])(epair|evdwl)\b"
FULL_WEIGHTS = r"special_bonds.* lj(/coul)?( 1(\.0*)?){3}( |$)"


class Rules:
    """Remembers what stands in the model's way, since that may come before `pair_style`."""

    def __init__(self, is_pair_style: bool) -> None:
        self.is_pair_style = is_pair_style
        self.keeps_bonded_pairs = False
        self._obstacles: dict[tuple[str, ...], str] = {}

    def note(self, words: list[str], place: str, uses_model: bool) -> None:
        """Raises the refusal at once if the model is in use."""
        name = words[0]
        if name == "clear":  # which variables outlive
            self._obstacles = {k: v for k, v in self._obstacles.items() if k[0] == "variable"}
        if name in ("clear", "read_restart", "special_bonds"):  # each sets all the weights
            self.keeps_bonded_pairs = bool(re.match(FULL_WEIGHTS, " ".join(words)))
        if name in ("fix", "unfix", "fix_modify") and words[1:2] == [FIX_ID]:
            raise InputError(f"The fix ID {FIX_ID} is the model's own. Choose another.")
        key, found = _key_of(words), self._obstacle_in(words)
        if found and uses_model:
            raise _refusal(*found)
        if key and found:
            self._obstacles[key] = f"`{found[0]}` ({place}). {found[1]}"
        elif key:
            self._obstacles.pop(key, None)

    def check_formulas(self, text: str) -> None:
        if not self.is_pair_style and (match := re.search(PAIR_ENERGY, formulas_in(text))):
            raise _refusal(match[1], NO_PAIR_ENERGY)

    def require_no_obstacle(self) -> None:
        for obstacle in self._obstacles.values():
            raise InputError(f"pair_style mpi_train cannot be used with {obstacle}")

    def _obstacle_in(self, words: list[str]) -> tuple[str, str] | None:
        """What to call it, and why it is one."""
        name, style = words[0], next(iter(words[3:4]), "")
        if name == "compute":
            for pattern, reason in COMPUTES.items():
                if re.fullmatch(pattern, style):
                    return f"compute {style}", reason
            if style == "born/matrix" and "numdiff" not in words:
                return "compute born/matrix", f"{NO_PAIRS} Add the keyword numdiff."
        if name == "neigh_modify" and (keyword := _exclusion_in(words)):
            return f"neigh_modify {keyword}", EXCLUDES
        if name == "pair_write":
            return name, NO_PAIRS
        return None if self.is_pair_style else _obstacle_to_a_fix(words, style)


def _refusal(name: str, reason: str) -> InputError:
    return InputError(f"`{name}` cannot be used with pair_style mpi_train. {reason}")


def _obstacle_to_a_fix(words: list[str], style: str) -> tuple[str, str] | None:
    name = words[0]
    if name in UNSEEING_COMMANDS:
        return name, UNSEEN
    if style in {"compute": UNSEEING_COMPUTES, "fix": UNSEEING_FIXES}.get(name, ()):
        return f"{name} {style}", UNSEEN
    if name == "compute" and style in COMPUTES_WITH_TERMS:
        terms = words[COMPUTES_WITH_TERMS[style] :]
        if any(term.startswith("pair") for term in terms) != ("fix" in terms):
            return f"compute {style} {' '.join(terms)}", NO_PAIR_TERM
    if name == "run_style" and words[1:] != ["verlet"]:
        return " ".join(words[:2]), UNSEEN
    if name == "pair_modify" and "compute" in words:
        return "pair_modify compute", UNSEEN
    if name == "thermo_style" and words[1:2] in (["multi"], ["yaml"]):
        return " ".join(words[:2]), NO_PAIR_ENERGY
    # Elsewhere than in these, the word is only evaluated inside $( ).
    is_formula = name == "thermo_style" or (name == "variable" and words[2:3] != ["string"])
    text = " ".join(words[3:] if name == "variable" else words)
    if match := re.search(PAIR_ENERGY, text if is_formula else formulas_in(text)):
        return match[1], NO_PAIR_ENERGY
    return None


def _exclusion_in(words: list[str]) -> str | None:
    for keyword, value in itertools.pairwise(words):
        if (keyword == "exclude" and value != "none") or (keyword == "include" and value != "all"):
            return keyword
    return None


def _key_of(words: list[str]) -> tuple[str, ...]:
    """Names what the command defines, replaces or removes. Empty if it has no lasting effect."""
    name = words[0]
    if name in ("compute", "uncompute", "fix", "unfix", "variable"):
        return (name.removeprefix("un"), *words[1:2])
    if name == "neigh_modify":
        return next(((name, word) for word in words if word in ("exclude", "include")), ())
    return (name,) if name in ("thermo_style", "run_style") else ()
