"""Ranks that share a structure's atoms train as one rank does."""

from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from mpi_train.data.cuts import faster_cut
from mpi_train.data.dataset import dataset_from_frames
from mpi_train.data.shards import PassCosts, cost_of, shard_batch
from tests import jobs, sabotage
from tests.data.reading import read

MODEL = ["--from_scratch", "--units", 8, "--num_blocks", 3, "--optimizer", "adam", "--epochs", 2]
DATA = ["--train_data_path", "large.xyz", "--valid_data_path", "test.xyz", "--balance", "edges"]
EXACT = [*MODEL, *DATA, "--dtype", "float64", "--trainable_shift", "--trainable_scale"]


@pytest.fixture
def large(workspace):
    """Cells of 600 to 2,000 edges with stress, and a molecule."""
    random, frames = np.random.RandomState(0), []
    for repeats in (2, 3, 0, 6, 2):
        atoms = (
            bulk("Cu", a=3.6, cubic=True).repeat((repeats, 2, 1)) if repeats else molecule("H2O")
        )
        atoms.symbols[:repeats] = "Au"
        atoms.rattle(0.08, rng=random)
        atoms.calc = EMT()
        atoms.get_forces()
        kept = ("energy", "forces", "stress")[: 2 + bool(repeats)]
        atoms.calc.results = {key: atoms.calc.results[key] for key in kept}
        frames.append(atoms)
    ase.io.write(workspace / "large.xyz", frames, parallel=False)
    return workspace


def run_split(folder, arguments, ranks, status=0, **plan):
    return jobs.run(
        folder, arguments, status, ranks=ranks, **sabotage.options(record_splitting=True, **plan)
    )


def rounds_of(rank):
    return [line.split() for line in Path(f"partners.{rank}").read_text().splitlines()]


@pytest.mark.parametrize(("ranks", "batch_size"), [(2, 1), (5, 3)])
def test_every_rank_works_and_the_run_is_the_same(cli, large, ranks, batch_size):
    cli(*EXACT, "--batch_size", batch_size, "--save_path", "one")
    run_split(large, [*EXACT, "--batch_size", batch_size], ranks)
    jobs.assert_same_run("results", "one")
    assert all(rounds_of(rank) for rank in range(ranks))
    assert max(map(len, rounds_of(1))) >= min(ranks - 1, 2)


def test_a_fine_tuning_with_frozen_blocks_is_the_same(cli, large):
    """Its reverse sweep stops short of one exchange, and its updates have owners."""
    cli(*EXACT, "--save_path", "start")
    arguments = [*DATA, "--load_model_path", "start", "--dtype", "float64", "--epochs", 1]
    arguments += ["--batch_size", 1, "--freeze_blocks", 1]
    cli(*arguments, "--save_path", "one")
    run_split(large, arguments, 3)
    jobs.assert_same_run("results", "one", tolerance=1e-6)
    assert rounds_of(2)


def test_the_compiled_kernels_split_too_and_between_hosts(cli, large):
    arguments = [*MODEL, *DATA, "--batch_size", 2, "--no-use_amp"]
    cli(*arguments, "--save_path", "one")
    older = {"ATEN_CPU_CAPABILITY": "default"}
    output = run_split(
        large, arguments, 3, ranks_per_host=2, rank=1, environment=older, fail_in_round=[None, None]
    )
    assert "Kernels: native" in output
    jobs.assert_same_run("results", "one", tolerance=2e-3)
    assert ["1"] in rounds_of(2)


def test_atoms_without_edges_and_masked_forces_may_be_split(cli, large):
    """The gas comes last and is over a third of the cost, so the last rank gets no edge at all."""
    cluster = bulk("Cu", a=3.6, cubic=True).repeat((3, 2, 2))
    cluster.rattle(0.08, seed=0)
    atoms = Atoms(cluster.numbers, cluster.positions)
    atoms += Atoms("Cu729", 20 + 6.0 * np.indices((9, 9, 9)).reshape(3, -1).T)
    atoms.set_constraint(FixAtoms([0, 15]))
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(
        atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces()
    )
    ase.io.write("large.xyz", atoms, parallel=False)
    arguments = [*MODEL, "--train_data_path", "large.xyz", "--balance", "edges", "--no-use_amp"]
    (large / "test.xyz").unlink()
    cli(*arguments, "--save_path", "one")
    run_split(large, arguments, 3)
    jobs.assert_same_run("results", "one", tolerance=2e-3)
    assert rounds_of(2)


def test_a_split_step_that_is_not_finite_is_repeated_with_whole_frames(cli, large):
    cli(*EXACT, "--batch_size", 1, "--save_path", "one")
    run_split(large, [*EXACT, "--batch_size", 1], 2, rank=1, fail_in_round=[4, "nan"])
    jobs.assert_same_run("results", "one")


def test_distant_hosts_take_whole_frames(large):
    arguments = [*MODEL, *DATA[:4], "--batch_size", 1]
    assert "ranks idle" in run_split(large, arguments, 2, ranks_per_host=1, latency=0.02)
    assert not list(large.glob("partners.*"))


def test_hosts_that_step_apart_split_only_among_their_own_ranks(large):
    arguments = [*EXACT, "--batch_size", 2, "--sync_every", 2]
    run_split(large, [*arguments, "--save_path", "one_each"], 2, ranks_per_host=1)
    run_split(large, arguments, 4, ranks_per_host=2)
    assert {tuple(ranks) for rank in range(4) for ranks in rounds_of(rank)} == {("0",), ("1",)}
    jobs.assert_same_run("results", "one_each")


@pytest.mark.parametrize("round_", [0, 4, 8], ids=["forward", "prediction", "reverse"])
def test_a_rank_short_of_memory_makes_all_go_on_with_whole_structures(cli, large, round_):
    cli(*EXACT, "--batch_size", 2, "--save_path", "one")
    output = run_split(
        large, [*EXACT, "--batch_size", 2], 4, rank=1, fail_in_round=[round_, "memory"]
    )
    assert output.count("each rank takes whole frames") == 1
    jobs.assert_same_run("results", "one")
    assert len(rounds_of(0)) <= 2 * 9  # the next step was planned already


def test_an_error_between_two_blocks_ends_all_ranks_with_its_text(large):
    output = run_split(
        large, [*EXACT, "--batch_size", 2], 4, 1, rank=2, fail_in_round=[11, "raise"]
    )
    assert "On rank 2" in output
    assert output.count("ZeroDivisionError: sabotage") == 1


@pytest.mark.parametrize("ranks", [2, 3, 7, 40])
def test_a_cut_gives_each_atom_one_owner_and_partners_agree(large, ranks):
    dataset = dataset_from_frames(read("large.xyz")[0], 5.0)
    batch, speeds = np.array([3, 2, 0]), np.linspace(1, 2, ranks)
    passes = PassCosts(np.full(ranks, 8192.0), np.full(ranks, 400.0))
    costs = cost_of(dataset, batch)
    loads = np.bincount(shard_batch(costs, speeds, passes), costs, ranks)
    cut = faster_cut(dataset, batch, loads, speeds, passes)
    if ranks == 2:  # whole structures suit these speeds
        assert cut is None
        return
    held = [dataset.atoms_of(batch[cut.structures_of(rank)]) for rank in range(ranks)]
    owned = [atoms[cut.own_atoms(rank)] for rank, atoms in enumerate(held)]
    np.testing.assert_array_equal(np.concatenate(owned), dataset.atoms_of(batch))
    for rank in range(ranks):
        received = [held[rank][partner.received] for partner in cut.partners_of(rank)]
        assert sorted(np.concatenate([owned[rank], *received])) == sorted(held[rank])
        for partner, ghosts in zip(cut.partners_of(rank), received, strict=True):
            (back,) = (own for own in cut.partners_of(partner.rank) if own.rank == rank)
            np.testing.assert_array_equal(held[partner.rank][back.sent], ghosts)


def test_no_cut_makes_a_pass_larger_than_the_memory_allows(large):
    dataset, batch = dataset_from_frames(read("large.xyz")[0], 5.0), np.array([1, 1, 1])
    cost, speeds = float(cost_of(dataset, batch)[0]), np.ones(2)
    cuts = [
        faster_cut(
            dataset, batch, cost * np.array([2, 1]), speeds, PassCosts(limit * speeds, speeds)
        )
        for limit in (1.6 * cost, 1.4 * cost)
    ]
    assert [cut is not None for cut in cuts] == [True, False]
