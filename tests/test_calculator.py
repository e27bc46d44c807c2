import copy
import pickle
import subprocess
import sys

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from numpy.testing import assert_allclose

from mpi_train import Calculator, InputError
from mpi_train.data import moving_neighbours
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.data.domains import Domain
from mpi_train.data.moving_neighbours import MovingNeighbours
from mpi_train.data.neighbours import find_edges
from mpi_train.model.m3gnet.shape import ModelShape
from tests import jobs
from tests.structures import amplified_model, assorted, frame_of, rattled, skewed_crystal


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two checkpoints, which differ in their cutoffs too."""
    folder = tmp_path_factory.mktemp("models")
    for seed, cutoff in enumerate((5.0, 4.5)):
        model = amplified_model(ModelShape(units=16, num_blocks=2, cutoff=cutoff), seed=seed)
        torch.save(model.as_checkpoint(), folder / f"{seed}.pth")
    return sorted(folder.iterdir())


def test_it_matches_stock(stock, tmp_path):
    stock.write_amplified_checkpoint(tmp_path / "model.pth", units=32, num_blocks=2)
    ours = Calculator(tmp_path / "model.pth", device="cpu")
    for atoms in assorted()[1:5]:
        theirs = stock.calculate(tmp_path / "model.pth", atoms)
        assert ours.get_potential_energy(atoms) == pytest.approx(
            theirs.get_potential_energy(), 1e-5
        )
        scale = max(1, np.abs(theirs.get_forces()).max())
        assert_allclose(ours.get_forces(atoms), theirs.get_forces(), atol=1e-4 * scale)
        if atoms.pbc.all():
            assert_allclose(ours.get_stress(atoms), theirs.get_stress(), rtol=1e-4, atol=1e-6)


def pairs_of(domain):
    ends = domain.ids[domain.centre], domain.ids[domain.neighbour]
    return sorted(np.column_stack([*ends, domain.vector.round(6)]).tolist())


@pytest.mark.parametrize("index", [1, 2, 3], ids=["crystal", "molecule", "slab"])
def test_a_reused_list_equals_a_fresh_one_as_atoms_and_cell_drift(index, monkeypatch):
    searches = []
    monkeypatch.setattr(
        moving_neighbours, "find_edges", lambda *given: searches.append(1) or find_edges(*given)
    )
    atoms, random = assorted()[index], np.random.default_rng(0)
    atoms.positions += 20  # outside the cell
    neighbours, drift = MovingNeighbours(5.0, 1.0), 0.02 * random.normal(size=(len(atoms), 3))
    for _ in range(40):
        atoms.positions += drift
        if atoms.pbc.any():
            strain = np.eye(3) * 0.995 + 0.002 * random.normal(size=(3, 3))
            atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
        frame = frame_of(atoms)
        expected = Domain.whole(dataset_from_frames([frame], 5.0), 0)
        assert_allclose(pairs_of(neighbours.domain(frame)), pairs_of(expected), atol=2e-6)
    assert 1 < len(searches) < 10


def test_dynamics_conserves_energy(models):
    atoms = skewed_crystal()
    atoms.calc = Calculator(models[0], dtype="float64")
    start = atoms.get_total_energy()
    VelocityVerlet(atoms, 0.5 * units.fs).run(60)
    assert abs(atoms.get_total_energy() - start) < 0.01 * atoms.get_kinetic_energy()


def test_a_trained_model_relaxes_a_cell_to_its_teachers(trained_example):
    constants = []
    for calculator in (Calculator(trained_example / "results"), EMT()):
        atoms = rattled(bulk("Cu", a=3.68, cubic=True))
        atoms.calc = calculator
        assert BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.01, steps=100)
        constants.append(atoms.get_volume() ** (1 / 3))
    assert constants[0] == pytest.approx(constants[1], abs=0.03)


def test_several_models_give_the_mean_and_the_spread_that_predict_gives(cli, models, tmp_path):
    atoms = skewed_crystal()
    ase.io.write(tmp_path / "in.xyz", atoms, parallel=False)
    files = ["--data_path", tmp_path / "in.xyz", "--output", tmp_path / "out.xyz"]
    cli("predict", "--load_model_path", *models, *files)
    expected = ase.io.read(tmp_path / "out.xyz", parallel=False)
    atoms.calc = Calculator(models)
    assert_allclose(atoms.get_forces(), expected.get_forces(), atol=1e-4)
    assert_allclose(atoms.get_stress(), expected.get_stress(), atol=1e-5)
    for name in ("force_spread", "max_force_spread"):
        assert atoms.calc.get_property(name, atoms) == pytest.approx(expected.info[name], rel=1e-4)
    by_atom = atoms.calc.get_property("atom_force_spread", atoms)
    assert by_atom.max() == atoms.calc.get_property("max_force_spread", atoms)
    first, second = (Calculator(path).get_potential_energy(atoms) for path in models)
    assert atoms.calc.get_property("energy_spread", atoms) == pytest.approx(abs(first - second) / 2)
    assert atoms.get_properties(["energy"])["energy"] == pytest.approx((first + second) / 2)
    for name in ("md.xyz", "md.traj"):
        ase.io.write(tmp_path / name, atoms, parallel=False)
        written = ase.io.read(tmp_path / name, parallel=False)
        assert written.get_potential_energy() == pytest.approx((first + second) / 2)


def test_copies_work_and_one_calculator_serves_any_structure(models):
    calculator = Calculator(models[0])
    energies = [calculator.get_potential_energy(atoms) for atoms in assorted()]
    for twin in (copy.deepcopy(calculator), pickle.loads(pickle.dumps(calculator))):
        assert [twin.get_potential_energy(atoms) for atoms in assorted()[::-1]] == energies[::-1]
    with pytest.raises(PropertyNotImplementedError):
        calculator.get_stress(molecule("H2O"))


def test_bad_input_is_refused(models):
    for arguments, message in [
        (["nowhere.pth"], "no file nowhere.pth"),
        ([[]], "at least one model"),
        ([models[0], "gpu"], "one of auto, npu"),
        ([models[0], "cuda:x"], "such as npu"),
        ([models[0], "auto:99"], r"There is no \w+:99"),
    ]:
        with pytest.raises(InputError, match=message):
            Calculator(*arguments)
    lost = Atoms("H2", [[0, 0, 0], [np.nan, 0, 0]])
    for atoms, message in [
        (Atoms(), "no atoms"),
        (Atoms("Cf"), "has Cf"),
        (lost, "not a finite"),
        (Atoms("H2"), r"overlap.*atom\.$"),
    ]:
        with pytest.raises(InputError, match=message):
            Calculator(models[0]).get_forces(atoms)


def test_atoms_that_come_to_overlap_are_refused_with_a_reused_list_too(models):
    calculator = Calculator(models[0])
    calculator.get_forces(Atoms("H2", [[0, 0, 0], [0, 0, 0.45]]))
    for distance in (0.05, 0.0, 0.0):
        with pytest.raises(InputError, match="overlap"):
            calculator.get_forces(Atoms("H2", [[0, 0, 0], [0, 0, distance]]))


def test_it_needs_no_mpi(models):
    script = (
        "import sys; sys.modules['mpi4py'] = None\n"
        "from ase.build import bulk; from mpi_train import Calculator\n"
        "del sys.modules['mpi4py']\n"
        "print(Calculator(sys.argv[1]).get_potential_energy(bulk('Cu')), 'mpi4py' in sys.modules)"
    )
    command = [sys.executable, "-c", script, models[0]]
    energy, has_mpi = subprocess.check_output(command, env=jobs.job_environment()).split()
    assert float(energy) == pytest.approx(Calculator(models[0]).get_potential_energy(bulk("Cu")))
    assert has_mpi == b"False"


def test_errors_name_no_flag_and_no_rank(models, tmp_path):
    (tmp_path / "text.pth").write_text("no model")
    for arguments in (["absent"], [tmp_path / "text.pth"], [models[0], "hpu"]):
        with pytest.raises(InputError) as raised:
            Calculator(*arguments)
        assert not any(word in str(raised.value) for word in ("--load", "--device", "rank 0"))
