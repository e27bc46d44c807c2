"""Predictions in pieces and on many ranks, against the model differentiated as a whole."""

import copy

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

from mpi_train import Calculator, RunError
from mpi_train.data.domains import compact_groups
from mpi_train.data.moving_neighbours import MovingNeighbours
from mpi_train.devices.device import Device
from mpi_train.inference import pieces
from mpi_train.model.m3gnet.backends.predictor import FusedBlocks
from mpi_train.model.m3gnet.backends.triton import TritonPredictor
from mpi_train.model.m3gnet.shape import ModelShape
from tests import jobs
from tests.devices.npu_registry import CAPTURABLE, Trace
from tests.devices.stand_in import stand_in_device
from tests.kernels.comparing import require_triton
from tests.structures import amplified_model, assorted, frame_of, predict, rattled, skewed_crystal

MODEL = amplified_model(ModelShape(units=12, num_blocks=3))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pth"
    torch.save(MODEL.as_checkpoint(), path)
    return path


def crystal(repeats=(2, 2, 2)):
    return rattled(skewed_crystal().repeat(repeats), seed=1)


def assert_as_a_whole(atoms, tolerance, model=MODEL):
    energy, forces, stress = predict(model, atoms)
    energy = energy[0] + model.reference_energies[atoms.numbers].sum()
    assert atoms.get_potential_energy() == pytest.approx(energy, rel=tolerance)
    assert_allclose(atoms.get_forces(), forces, atol=tolerance * max(1, np.abs(forces).max()))
    if atoms.pbc.all():
        assert_allclose(atoms.get_stress(voigt=False), stress[0], atol=tolerance)


@pytest.mark.parametrize("limit", [None, 200, 1], ids=["whole", "pieces", "single atoms"])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 3e-5),
        ({"dtype": "float64"}, 1e-11),
        ({"dtype": "float64", "enable_op_fusion": False}, 1e-11),
    ],
    ids=["native", "portable", "plain"],
)
def test_pieces_change_no_result(path, options, tolerance, limit):
    calculator = Calculator(path, micro_batch_edges=limit, **options)
    for atoms in (crystal(), *assorted()):
        atoms.calc = calculator
        assert_as_a_whole(atoms, tolerance)


@pytest.mark.parametrize("limit", [None, 100], ids=["whole", "pieces"])
def test_pieces_with_the_triton_kernels(limit):
    require_triton()
    model, atoms = copy.deepcopy(MODEL).float(), skewed_crystal()
    predictor = pieces.DomainPredictor(model, TritonPredictor(model), Device(), limit)
    found = predictor(MovingNeighbours(5.0, 0).domain(frame_of(atoms))).by_atom()
    forces = predict(MODEL, atoms)[1]
    assert_allclose(found.forces, forces, atol=1e-4 * np.abs(forces).max())


def test_a_model_of_one_block(tmp_path):
    model, atoms = amplified_model(ModelShape(units=8, num_blocks=1)), crystal()
    torch.save(model.as_checkpoint(), tmp_path / "one.pth")
    atoms.calc = Calculator(tmp_path / "one.pth", micro_batch_edges=200)
    assert_as_a_whole(atoms, 3e-5, model)


def test_no_block_sees_more_than_the_memory_allows(path, monkeypatch):
    sizes, run = [], FusedBlocks.run
    monkeypatch.setattr(
        FusedBlocks, "run", lambda *given: sizes.append(len(given[2].centre)) or run(*given)
    )
    atoms = crystal()
    Calculator(path).get_forces(atoms)
    whole = sizes[0]
    sizes.clear()
    monkeypatch.setattr(pieces, "CPU_BYTES", 1e6)
    Calculator(path).get_forces(atoms)
    assert max(sizes) < whole / 3 and sum(sizes) == 5 * whole  # two of three blocks run twice


@pytest.mark.parametrize("stored", [1, 0], ids=["on the card", "on the host"])
def test_pieces_on_a_card(path, monkeypatch, stored):
    monkeypatch.setattr(pieces, "STORED_MEMORY", stored)
    atoms = crystal((2, 1, 1))
    with stand_in_device():
        atoms.calc = Calculator(path, micro_batch_edges=120)
        with Trace() as trace:
            atoms.get_forces()
    assert_as_a_whole(atoms, 3e-5)
    assert trace.names - CAPTURABLE == set()


@pytest.mark.parametrize("limit", [None, 300])
def test_padding_changes_no_result(path, monkeypatch, limit):
    atoms = crystal()
    with monkeypatch.context() as patch:
        patch.setattr(Device, "wants_fixed_shapes", True)
        atoms.calc = Calculator(path, dtype="float64", micro_batch_edges=limit)
        atoms.get_forces()
    assert_as_a_whole(atoms, 1e-11)


def test_pieces_shrink_when_the_memory_runs_out(path, monkeypatch):
    run, most = FusedBlocks.run, 300

    def limited(self, number, graphs, inputs):
        if number and len(graphs.centre) > most:
            raise MemoryError
        return run(self, number, graphs, inputs)

    monkeypatch.setattr(FusedBlocks, "run", limited)
    atoms = crystal()
    atoms.calc = Calculator(path)
    assert_as_a_whole(atoms, 3e-5)
    most = 0
    with pytest.raises(RunError, match=r"32 atoms .* do not fit"):
        Calculator(path).get_forces(atoms)


def test_per_atom_energies_are_stocks(stock, tmp_path):
    stock.write_amplified_checkpoint(tmp_path / "model.pth", units=16, num_blocks=2)
    theirs, seen = stock.calculate(tmp_path / "model.pth", crystal((2, 1, 1))), []
    normalizer = theirs.calc.potential.model.normalizer
    normalizer.register_forward_hook(lambda *given: seen.append(given[2].detach().numpy()))
    theirs.get_potential_energy()
    ours = Calculator(tmp_path / "model.pth").get_potential_energies(theirs)
    assert_allclose(ours, seen[0].ravel(), rtol=1e-5)  # both are in fp32


def test_per_atom_stresses_sum_to_the_total_and_follow_their_atoms(path):
    small, calculator = skewed_crystal(), Calculator(path, dtype="float64", micro_batch_edges=200)
    stresses = calculator.get_stresses(small)
    assert_allclose(stresses.sum(axis=0), calculator.get_stress(small), atol=1e-12)
    assert np.ptp(stresses, axis=0).min() > 1e-5
    larger = calculator.get_stresses(small.repeat(2))
    assert_allclose(8 * larger, np.tile(stresses, (8, 1)), atol=1e-12)
    # Two atoms of a dimer share its virial equally, whichever has the larger energy.
    dimer = Atoms("NaCl", [[0, 0, 0], [0, 0, 2.4]], cell=[20, 20, 20], pbc=True)
    half = -2.4 * calculator.get_forces(dimer)[1, 2] / 2 / dimer.get_volume()
    assert_allclose(calculator.get_stresses(dimer)[:, 2], [half, half], rtol=1e-9)


@pytest.mark.parametrize("pbc", [True, (True, False, True), False], ids=str)
def test_the_ranks_domains_hold_every_pair_once(pbc):
    atoms = crystal((6, 2, 9))
    atoms.pbc = pbc
    atoms.positions -= 7
    frame = frame_of(atoms)
    whole = MovingNeighbours(5.0, 0).domain(frame)
    groups = compact_groups(whole.positions, np.ones(len(atoms), int), 5)
    parts = [MovingNeighbours(5.0, 1.0).domain(frame, own) for own in groups]
    assert all(len(part.ids) < len(atoms) for part in parts)

    def pairs(domain):
        ends = domain.ids[domain.centre], domain.ids[domain.neighbour]
        return np.column_stack([*ends, domain.vector.round(5)]).tolist()

    found = sorted(pair for part in parts for pair in pairs(part))
    assert_allclose(found, sorted(pairs(whole)), atol=2e-5)


def test_predict_divides_a_large_frame_among_the_ranks(path, tmp_path):
    slab = rattled(bulk("Si", cubic=True).repeat((4, 4, 2)))
    slab.pbc = (True, True, False)
    slab.center(vacuum=6, axis=2)
    frames = [skewed_crystal(), crystal((3, 5, 5)), assorted()[2], slab]
    ase.io.write(tmp_path / "in.xyz", frames, parallel=False)
    flags = ["--load_model_path", path, "--data_path", "in.xyz", "--dtype", "float64"]
    output = jobs.run(
        tmp_path, ["predict", *flags, "--per_atom", "--micro_batch_edges", 2000], ranks=3
    )
    assert "300 atoms are divided among 3 ranks" in output
    calculator = Calculator(path, dtype="float64")
    for atoms in ase.io.read(tmp_path / "predictions.xyz", ":", parallel=False):
        assert_as_a_whole(atoms, 1e-6)  # the file has eight decimals
        expected = calculator.get_potential_energies(atoms)
        assert_allclose(atoms.get_potential_energies(), expected, atol=1e-6)
        if atoms.pbc.all():
            assert_allclose(atoms.get_stresses(), calculator.get_stresses(atoms), atol=1e-7)


def test_predict_keeps_the_order_of_large_and_small_frames(cli, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frames = [crystal(), skewed_crystal(), assorted()[2], crystal((1, 2, 3)), assorted()[3]]
    ase.io.write("in.xyz", frames, parallel=False)
    cli("predict", "--load_model_path", path, "--data_path", "in.xyz", "--micro_batch_edges", 400)
    written = ase.io.read("predictions.xyz", ":", parallel=False)
    assert [len(atoms) for atoms in written] == [len(atoms) for atoms in frames]
    for atoms in written:
        assert_as_a_whole(atoms, 3e-5)
