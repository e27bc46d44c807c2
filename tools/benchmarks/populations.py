"""Populations of a small model on acetylacetone, in fp32."""

import tempfile

import numpy as np
from scipy.stats import spearmanr

from mpi_train.model.files import read_model
from tests import jobs
from tools.benchmarks.hosts import on, two_hosts, unconnected
from tools.benchmarks.runs import (
    WALL,
    Benchmark,
    Launch,
    Rows,
    force_errors,
    rms,
    seconds_in,
    timed_command,
    train_seconds,
)

SMALL = ("--units", 32, "--num_blocks", 2)
EPOCHS, SEEDS, SELECTED_FRAMES, TURNS = 10, (1, 2, 3), 20, 3
WHOLE_JOB = {"job": "mpi_train.training.job:Job.run"}  # with all checkpoints and the report


def _data(bench: Benchmark, name: str = "acac", frames: int = 200) -> list[object]:
    return [*bench.split(name, np.s_[50 : 50 + frames], np.s_[:50], shuffled=True), "--no-use_amp"]


def pbt(bench: Benchmark) -> Rows:
    """Validation force MAEs in meV/Å, from a poor and a good learning rate."""
    new = [*SMALL, *_data(bench)]
    default = bench.train_anew(1, *new).settings["lr"]
    for lr in (default / 20, default * 20, default):
        runs = {
            "one run": bench.train_anew(EPOCHS, *new, "--lr", lr),
            "pbt": bench.train_anew(EPOCHS, *new, "--lr", lr, "--population_mode", "pbt"),
            "one run, 4 times as long": bench.train_anew(4 * EPOCHS, *new, "--lr", lr),
        }
        yield {"lr": lr} | {name: run.errors("best")["meV/Å"] for name, run in runs.items()}


def committee(bench: Benchmark) -> Rows:
    """The spread's rank correlation with the error at 600 K, and the MAE with more such frames."""
    hot = bench.file("acac_600K")
    for seed in SEEDS:
        new = [EPOCHS, *SMALL, *_data(bench), "--seed", seed]
        members = bench.train_anew(*new, "--population_mode", "committee").folder
        frames = bench.predict(members, hot)
        spreads = [atoms.info["force_spread"] for atoms in frames]
        correlation = spearmanr(spreads, list(map(rms, force_errors(frames))))[0]

        selection = bench.predict(members, hot, "--select", SELECTED_FRAMES)
        added = {"selected": [atoms.info["source_frame"] for atoms in selection]}
        added["random"] = np.random.RandomState(seed).choice(len(frames), len(selection), False)
        models = {"before": members / "members/0"}
        for name, rows in added.items():
            more = ["--train_data_path", bench.part("acac_600K", rows)]
            models[name] = bench.train_anew(*new, *more).folder
        # All three are scored on the same frames, which none of them has seen.
        unseen = bench.part("acac_600K", np.setdiff1d(range(len(frames)), list(added.values())))
        errors = {name: bench.score(model, unseen)["force MAE"] for name, model in models.items()}
        yield {"seed": seed, "correlation": correlation} | errors


def snes(bench: Benchmark) -> Rows:
    """Fine-tuning a model of 300 K on frames of 600 K."""
    start = bench.train_anew(EPOCHS, *SMALL, *_data(bench)).folder / "last_model.pth"
    tuning = ["--load_model_path", start, *_data(bench, "acac_600K", 100), "--epochs", EPOCHS]
    ways = {
        "snes": ["--optimizer", "snes", "--epochs", 200],
        "gradients, readout alone": ["--freeze_blocks", 2],
        "gradients, whole model": [],
    }
    for name, flags in ways.items():
        run = bench.run(*tuning, *flags)
        row = {"": name, "seconds": train_seconds(run.folder), "from": run.errors("start")["meV/Å"]}
        yield row | run.errors("best")


def link(bench: Benchmark) -> Rows:
    """Two members on two hosts, where a gradient takes as long to send as to compute."""
    new = [*SMALL, *_data(bench, frames=450), "--batch_size", 4]
    short = bench.train_anew(3, *new).folder
    step = 3 * jobs.history(short)[-1]["train_seconds"] / jobs.summary(short)["steps"]
    weights = sum(part.numel() for part in read_model(short / "last_model.pth").parameters())
    bits_per_second = 32 * weights / step

    def seconds(launch: Launch, *flags: object) -> float:
        with tempfile.TemporaryDirectory() as folder:
            words = ["--from_scratch", "--epochs", 50, *new, *flags, "--save_path", folder]
            found = timed_command([*words, *bench.flags], WHOLE_JOB, launch)[0]
        return seconds_in(found["job"])[WALL]

    with two_hosts() as rig:
        rig.throttle(f"{bits_per_second:.0f}bit")
        for _ in range(TURNS):
            apart = np.mean(unconnected(rig, seconds))
            for mode in ("committee", "pbt"):
                before = sum(map(rig.tx_bytes, rig.hosts))
                own = seconds(on(rig, rig.hosts), "--population", 2, "--population_mode", mode)
                busy = 8 * (sum(map(rig.tx_bytes, rig.hosts)) - before) / bits_per_second / own
                yield {"": mode, "of unconnected": f"{apart / own:.0%}", "link busy": f"{busy:.1%}"}


CASES = (pbt, committee, snes, link)
