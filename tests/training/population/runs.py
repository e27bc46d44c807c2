"""Small populations whose results repeat to rounding, and their comparison."""

import json
import math
from pathlib import Path

import torch

from mpi_train.training.epochs import Epochs
from tests import jobs

PBT = [*jobs.EXACT, "--epochs", 3, "--population", 4, "--population_mode", "pbt"]
COMMITTEE = [*jobs.EXACT, "--epochs", 3, "--population", 4, "--population_mode", "committee"]
SNES = [*jobs.EXACT, "--epochs", 3, "--population", 6, "--optimizer", "snes"]
COMMANDS = {"pbt": PBT, "committee": COMMITTEE, "snes": SNES}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def make_diverge(monkeypatch, member, after_epochs):
    finish_epoch = Epochs.finish_epoch

    def diverging(epochs, wants_pause):
        if (epochs.member, epochs.state.progress.epoch) == (member, after_epochs):
            epochs.state.flat.weights.fill_(math.nan)
        return finish_epoch(epochs, wants_pause)

    monkeypatch.setattr(Epochs, "finish_epoch", diverging)


def assert_same_population(folder, reference, tolerance=1e-9):
    folder = Path(folder)
    jobs.assert_same_run(folder, reference, tolerance)
    assert jobs.summary(folder).get("population") == jobs.summary(reference).get("population")
    for member in reference.glob("members/*"):
        jobs.assert_same_run(folder / "members" / member.name, member, tolerance)
    for name in ("lineage.jsonl", "schedule.jsonl"):
        if (reference / name).exists():
            actual, expected = lines(folder / name), lines(reference / name)
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
