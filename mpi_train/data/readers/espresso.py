"""What ASE's reader of Quantum ESPRESSO's output misses: hybrids' energies, and Hubbard U."""

import re
from contextlib import closing
from pathlib import Path

from mpi_train.data.readers.text import Lines, read_text
from mpi_train.data.readers.values import element_of_kind

EXACT_EXCHANGE = b"EXX: now go back to refine"
_ENERGY, _HYBRID_ENERGY = "!    total energy", "!!   total energy"
_HUBBARD = re.compile(
    r"U\(\s*(?P<kind>[A-Z][a-z]?)\w*-\d[spdf]\) *= *(?P<u>-?\d+\.\d+)"  # from version 7.1
    r"|(?P<old_kind>[A-Z][a-z]?)\w* +[0-3] +(?P<old_u>-?\d+\.\d{4})(?: +-?\d+\.\d{4}){3}$"
)


def with_hybrid_energies(path: Path) -> str:
    """The output, in which only each step's last energy has the mark that ASE looks for.

    A hybrid run marks every inner loop's energy so, and the first has no exact exchange at all.
    """
    runs = re.split("(?=Program PWSCF)", "".join(read_text(path)))
    return "".join(
        run.replace(_ENERGY, "").replace(_HYBRID_ENERGY, _ENERGY)
        if EXACT_EXCHANGE.decode() in run
        else run
        for run in runs
    )


def hubbard_parameters(path: Path) -> dict[int, str]:
    """By atomic number, for the elements that have a U."""
    found: dict[int, set[str]] = {}
    with closing(Lines(path)) as lines:
        for text, _ in lines:
            if match := _HUBBARD.match(text):
                number = element_of_kind(match["kind"] or match["old_kind"], "ATOMIC_SPECIES")
                found.setdefault(number, set()).add(f"{float(match['u'] or match['old_u']):.2f} eV")
    return {number: " and ".join(sorted(values)) for number, values in found.items()}
