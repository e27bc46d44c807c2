"""Quantum ESPRESSO's output, made up, with only the lines that carry data."""

import pytest
from ase.units import Rydberg

from mpi_train.data.readers.levels import conflict
from tests.data.reading import read, saved

START = """
     Program PWSCF v.7.2 starts on  1Jan2024
     number of atoms/cell      =            2
     number of atomic types    =            2
     celldm(1)=   8.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )
{}
     site n.     atom                  positions (alat units)
         1           Fe1 tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           O   tau(   2) = (   0.4000000   0.0000000   0.0000000  )
"""
FORCES = """
     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     0.01000000    0.00000000    0.00000000
     atom    2 type  2   force =    -0.01000000    0.00000000    0.00000000
"""
REFINE = "     EXX: now go back to refine exchange calculation\n"


def energy(value, mark="!"):
    return f"{mark:2}   total energy              =     {value:.8f} Ry\n"


def test_a_hybrid_gives_its_last_energy_and_an_unfinished_one_none(tmp_path):
    loops = START.format("") + energy(-10) + REFINE + energy(-11) + energy(-11.1, "") + REFINE
    whole = loops + energy(-11.2) + energy(-11.3, "!!") + FORCES
    (frame,), _ = read(saved(tmp_path, whole, "a.out"))
    assert frame.energy == pytest.approx(-11.3 * Rydberg)
    frames, _ = read(saved(tmp_path, whole + loops, "a.out"))
    assert sum(frame.has_labels for frame in frames) == 1


@pytest.mark.parametrize(
    "line", ["     U(Fe1-3d) =  4.3000", "  Fe1    2     4.3000   0.0000   0.0000   0.0000"]
)
def test_a_hubbard_u_makes_another_level(tmp_path, line):
    for name, hubbard in (("a.out", line), ("b.out", line), ("c.out", "")):
        saved(tmp_path, START.format(hubbard) + energy(-10) + FORCES, name)
    assert "the Hubbard U of Fe is 4.30 eV" in conflict(*read(tmp_path)[1].levels)
