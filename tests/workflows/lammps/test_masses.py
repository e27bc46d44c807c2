"""Which masses contradict the elements of `pair_coeff`."""

import numpy as np
import pytest
from ase.data import atomic_masses, atomic_numbers

from mpi_train.config.accept import Doubts
from mpi_train.errors import InputError
from mpi_train.workflows.lammps.translator import check_masses


def check(elements, masses):
    check_masses(np.array([atomic_numbers[name] for name in elements.split()]), masses, Doubts(()))


@pytest.mark.parametrize(
    ("elements", "masses", "message"),
    [
        ("H O", [16.0, 1.0], "type 1 .* that of O.*type 2 .* that of H"),
        ("H O", [63.546, 15.999], r"type 1 .* that of Cu\. Give"),
        ("Co Ni", [58.693, 58.933], "that of Ni.* that of Co"),
        ("Co Ni", [58.7, 58.9], "that of Ni.* that of Co"),
        ("Al Si", [28, 27], "that of Si.* that of Al"),
        ("Cu", [197], "that of Au"),
        ("H O", [17.999, 2.014], "type 1 .* far from.*type 2 .* far from"),
    ],
    ids=str,
)
def test_contradictions_are_refused(elements, masses, message):
    with pytest.raises(InputError, match=message):
        check(elements, masses)


def test_rounded_masses_pass():
    for digits in (0, 1, 2):
        check_masses(np.arange(1, 95), atomic_masses[1:95].round(digits), Doubts(()))


def test_isotopes_and_placeholders_pass():
    check("H H Li B C O Fe Cu U", [2.014, 3.016, 6.015, 10.013, 13.003, 17.999, 56.935, 63, 235.04])
    check("Si Si", [1e-20, 1e20])
    check("Si", [])
