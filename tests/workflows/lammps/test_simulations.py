"""One long input for each build, with a test for each of its stages."""

import shutil

import numpy as np
import pytest
import torch
from ase import Atom, units
from ase.build import bulk
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from mpi_train import Calculator
from mpi_train.model.m3gnet.shape import ModelShape
from tests.structures import amplified_model, rattled
from tests.workflows.lammps import inputs
from tests.workflows.lammps.inputs import PAIR, Report, assert_as_stock, box_of, report, salt

OVERLAYS = {  # D3's cutoff is so long that only a half list has room for its neighbours
    "zbl": ("zbl 2.5 3.5", "* * zbl 11 11"),
    "d3": ("dispersion/d3 bj pbe 19 7", "* * dispersion/d3 Na Cl"),
}
QUANTITIES = ("energy", "forces", "stress", "energies", "stresses")
SITE = [1.4, 1.3, 7.9]  # Å, above the slab
KELVIN, MARGIN = 150, 0.15  # the margin of the chemical potential, in eV, is 12 kT
NVE_STEPS = 60
PER_ATOM = {
    "cg": "minimize 0 0 2 20",
    "fire": "min_style fire\nminimize 0 0 2 20",
    "swap": "fix swap all atom/swap 1 2 1 1e6 types 1 2\nrun 2\nunfix swap",
    "rerun": "rerun cg.dump dump x y z",
}


def stages():
    return f"""{box_of(salt())}{PAIR}
variable turn loop 2
label again
displace_atoms all random 0.1 0.1 0.1 ${{turn}} units box
{report("loop${turn}")}
if "${{turn}} == 1" then "write_restart saved" else "delete_atoms region box" "jump SELF onwards"
next turn
jump SELF again
print "not skipped" file skipped
label onwards
run 0
print "$(pe)" file empty
clear
read_restart saved
{PAIR}{report("restart")}
replicate 1 2 1
{report("replicated")}
group gone id 3 20
delete_atoms group gone
create_atoms 2 single 1.3 1.4 1.2 units box
{report("changed")}
pair_coeff * * other.pth Na Cl
{report("other")}
{box_of(salt())}
group held id 1 2
fix hold held setforce 0 0 0
{PAIR}{report("held")}
unfix hold
fix swap all atom/swap 1 3 1 1e6 types 1 2
run 2
unfix swap
{report("swapped")}
rerun loop2.atoms dump x y z
{report("rerun")}
minimize 0 0 5 20
{report("minimized")}
"""


def overlay(name):
    style, coefficients = OVERLAYS[name]
    return f"""{box_of(salt())}
pair_style hybrid/overlay mpi_train {style}
pair_coeff {coefficients}
pair_coeff * * mpi_train model.pth Na Cl
{report(f"with_{name}")}
pair_style hybrid/overlay {style}
pair_coeff {coefficients}
{report(f"only_{name}")}
"""


def scaled():
    """The user's own `zero` shares its name with a sub-style of ours."""
    return f"""{box_of(salt())}
neighbor 0 bin
pair_style hybrid/scaled 0.5 mpi_train
pair_coeff * * mpi_train model.pth Na Cl
{report("half")}
variable growing equal 0.25+step/4
pair_style hybrid/scaled 1 zero 6 v_growing mpi_train 2 zbl {OVERLAYS["zbl"][0][4:]}
pair_coeff * * zero
pair_coeff * * mpi_train model.pth Na Cl
pair_coeff {OVERLAYS["zbl"][1]}
fix energies all print 1 "$(step) $(pe)" file growing screen no
run 2
unfix energies
{report("grown")}
"""


def per_atom():
    """Each dump is made inside its command, by computes that no earlier `run` has seen."""
    text = f"{box_of(salt())}{PAIR}"
    for name, command in PER_ATOM.items():
        text += f"""run 1
compute energies all pe/atom
compute stresses all stress/atom NULL virial
compute sum all reduce sum c_energies
thermo_style custom step pe c_sum
dump inside all custom 1 {name}.dump id type x y z c_energies c_stresses[1*3]
dump_modify inside sort id format float %.15g
{command}
print "$(pe) $(c_sum)" append sums screen no
undump inside
thermo_style custom step pe
uncompute sum
uncompute energies
uncompute stresses
"""
    return text


def monte_carlo(oracle, released):
    """At each side of the chemical potential at which an atom is as often at SITE as not."""
    bare = inputs.slab()
    bare.set_cell([9.6, 5.4, 20])
    bare.pbc = True
    covered = bare + Atom("Cl", SITE)
    energy = oracle.get_potential_energy(covered) - oracle.get_potential_energy(bare)
    thermal = units.kB * KELVIN
    wavelength = np.sqrt(2 * np.pi / (Atom("Cl").mass * thermal)) * units._hbar * units.J * units.s
    balance = energy + thermal * np.log(wavelength**3 / 0.002**3)
    region = " ".join(f"{middle - 0.001} {middle + 0.001}" for middle in SITE)
    text = ""
    for atoms in (bare, covered):
        for potential in (balance - MARGIN, balance + MARGIN):
            text += f"""{box_of(atoms)}{PAIR.replace("model.pth", str(released))}
region site block {region} units box
fix exchange all gcmc 1 12 0 2 7 {KELVIN} {potential} 0 region site max 1
run 1
print "$(atoms - {len(bare)})" append adsorbed
"""
    return text


def silicon():
    return rattled(bulk("Si", cubic=True))


def dynamics(released):
    pair = f"pair_style mpi_train\npair_coeff * * {released} Si\n"
    return f"""{box_of(silicon(), ["Si"])}{pair}
timestep 0.002
fix 1 all nve
fix 2 all print 1 "$(etotal)" file nve screen no
run {NVE_STEPS}
write_dump all custom nve.atoms id xu yu zu modify sort id format float %.15g
{box_of(bulk("Si", a=5.54, cubic=True), ["Si"])}{pair}
velocity all create 10 1 mom yes
timestep 0.005
fix 1 all npt temp 10 10 0.1 iso 0 0 0.5 drag 2
fix 2 all print 1 "$(vol)" file npt screen no
run 160
"""


@pytest.fixture(scope="module")
def release(stock, released_model):
    return stock.MatterSimCalculator.from_checkpoint(str(released_model), device="cpu")


@pytest.fixture(scope="module", params=[("conda", 2), ("debian", None)], ids=lambda pair: pair[0])
def folder(request, model, release, released_model, tmp_path_factory):
    build, ranks = request.param
    folder = tmp_path_factory.mktemp(build)
    shutil.copy(model, folder)
    other = amplified_model(ModelShape(units=8, num_blocks=1, cutoff=6.0))
    torch.save(other.as_checkpoint(), folder / "other.pth")
    overlays = overlay("zbl") + (overlay("d3") if build == "conda" else "")
    text = stages() + overlays + scaled() + per_atom()
    text += monte_carlo(release, released_model) + dynamics(released_model)
    inputs.run(folder, text, build, ranks)
    return folder


def test_a_loop_with_an_include_and_a_restart(folder, oracle):
    first, second, restart = (Report(folder, n, salt()) for n in ("loop1", "loop2", "restart"))
    for found in (first, second, restart):
        assert_as_stock(found, oracle)
    assert restart.energy == pytest.approx(first.energy, abs=1e-5) != second.energy
    assert not (folder / "skipped").exists()


def test_atoms_come_and_go(folder, oracle):
    replicated, changed = (Report(folder, n, salt() * (1, 2, 1)) for n in ("replicated", "changed"))
    assert (len(replicated.atoms), len(changed.atoms)) == (32, 31)
    assert_as_stock(replicated, oracle)
    assert_as_stock(changed, oracle)
    assert np.loadtxt(folder / "empty") == 0


def test_another_model_with_a_longer_cutoff_takes_over(folder):
    found = Report(folder, "other", salt() * (1, 2, 1))
    assert_as_stock(found, Calculator(folder / "other.pth"))


def test_an_earlier_fix_acts_on_the_models_forces(folder, oracle):
    found = Report(folder, "held", salt())
    assert not found.forces[:2].any()
    expected = oracle.get_forces(found.atoms)[2:]
    assert_allclose(found.forces[2:], expected, atol=1e-4 * np.abs(expected).max())


def test_swapping_rerunning_and_minimizing(folder, oracle):
    swapped, rerun, least = (Report(folder, n, salt()) for n in ("swapped", "rerun", "minimized"))
    for found in (swapped, rerun, least):
        assert_as_stock(found, oracle)
    assert (swapped.atoms.numbers != salt().numbers).any()
    assert least.energy < rerun.energy - 0.01


def test_overlays_add_to_the_model(folder, oracle):
    for name in OVERLAYS if "conda" in folder.name else ["zbl"]:
        both, alone = (Report(folder, f"{kind}_{name}", salt()) for kind in ("with", "only"))
        assert abs(alone.energy) > 0.1
        for quantity in QUANTITIES:
            setattr(both, quantity, getattr(both, quantity) - getattr(alone, quantity))
        assert_as_stock(both, oracle)


def test_a_constant_or_a_variable_scales_the_model(folder, oracle):
    half, grown, zbl = (Report(folder, name, salt()) for name in ("half", "grown", "only_zbl"))
    for quantity in QUANTITIES:
        setattr(half, quantity, getattr(half, quantity) / 0.5)
        setattr(grown, quantity, (getattr(grown, quantity) - 2 * getattr(zbl, quantity)) / 0.75)
    assert_as_stock(half, oracle)
    assert_as_stock(grown, oracle)
    steps, energies = np.loadtxt(folder / "growing").T
    assert_allclose(energies, (0.25 + steps / 4) * half.energy + 2 * zbl.energy, rtol=1e-6)


@pytest.mark.parametrize("name", PER_ATOM)
def test_per_atom_values_are_right_inside_and_after(folder, model, name):
    inputs.assert_dump_is_right(folder / f"{name}.dump", salt(), Calculator(model))
    total, summed = np.loadtxt(folder / "sums")[list(PER_ATOM).index(name)]
    assert summed == pytest.approx(total, rel=1e-10)


def test_gcmc_inserts_and_deletes_at_the_models_energy(folder):
    assert np.loadtxt(folder / "adsorbed").tolist() == [0, 1, 0, 1]


def test_nve_conserves_the_energy_as_ase_does(folder, released_model):
    atoms, energies = silicon(), []
    atoms.wrap()
    atoms.calc = Calculator(released_model)
    integrator = VelocityVerlet(atoms, 2 * units.fs)
    integrator.attach(lambda: energies.append(atoms.get_total_energy()))
    integrator.run(NVE_STEPS)
    found = np.loadtxt(folder / "nve")[-NVE_STEPS:]
    assert_allclose(found, energies[-NVE_STEPS:], atol=2e-5)
    assert np.ptp(found) < 1.1 * np.ptp(energies) < 0.02 * atoms.get_kinetic_energy()
    assert_allclose(np.loadtxt(folder / "nve.atoms", skiprows=9)[:, 1:], atoms.positions, atol=1e-4)


def test_npt_finds_the_relaxed_volume(folder, release):
    crystals = [bulk("Si", a=a) for a in (5.42, 5.46, 5.50)]
    stresses = [release.get_stress(crystal)[0] for crystal in crystals]
    relaxed = np.interp(0, stresses, [4 * crystal.get_volume() for crystal in crystals])
    volumes = np.loadtxt(folder / "npt")
    assert volumes[0] > 1.03 * relaxed
    assert volumes[-60:].mean() == pytest.approx(relaxed, rel=0.003)
