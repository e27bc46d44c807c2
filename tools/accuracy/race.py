"""Time to the error that MatterSim reaches on acac: on one core, and on two hosts."""

import re
import time

import numpy as np

from tests import jobs
from tests.cluster.rig import Rig
from tools.accuracy.runs import Rows, Workshop, command
from tools.benchmark_scaling import Trials

STOCK_EPOCHS = 30
STOCK_ERROR = 0.052  # eV/Å, its best validation force MAE in those epochs
FEWEST_EPOCHS, MOST_EPOCHS = 2, 10


def against_stock(shop: Workshop) -> Rows:
    """The rate decays to the last epoch, so each length is a run of its own."""
    train, valid = shop.part("acac", 0, 450), shop.part("acac", 450, 500)
    folder = shop.output / "acac_stock"
    if len(jobs.history(folder)) < shop.stock_epochs:
        folder.mkdir(exist_ok=True)
        history = folder / "history.jsonl"
        command(train, valid, shop.stock_epochs, history, module="tools.accuracy.stock")
    rows = jobs.history(folder)
    stock_seconds = STOCK_EPOCHS * np.median([row["seconds"] for row in rows])
    yield f"MatterSim's {STOCK_EPOCHS} epochs, from {len(rows)} timed", f"{stock_seconds:.0f} s"
    yield (
        "its best force MAE in those",
        f"{1e3 * min(row['valid_mae_f'] for row in rows):.1f} meV/Å",
    )

    for epochs in range(FEWEST_EPOCHS, MOST_EPOCHS + 1):
        run = shop.train(
            f"acac_{epochs}", train, epochs, "--from_scratch", "--valid_data_path", valid
        )
        error = min(row["valid_mae_f"] for row in run.history)
        share = f"1/{stock_seconds / run.wall_seconds:.1f} of MatterSim's"
        yield f"{epochs} epochs", f"{1e3 * error:.1f} meV/Å in {run.wall_seconds:.1f} s, {share}"
        if error <= STOCK_ERROR:
            break
    hot = shop.errors(run, shop.file("acac_600K"))
    yield "600 K test MAE", f"{hot['forces'][0]:.1f} meV/Å, {hot['energy'][0]:.2f} meV/atom"


def two_hosts(shop: Workshop) -> Rows:
    train, valid = shop.part("acac", 0, 450), shop.part("acac", 450, 500)
    settings = ["--from_scratch", "--train_data_path", train, "--valid_data_path", valid]
    with Rig() as rig:
        rig.throttle("1gbit")
        trials, seconds = Trials(rig, shop.output, [*settings, "--overwrite"]), []
        advice = re.search(r"Recommended for these hosts: (.*)", trials.launch(2, "check"))
        recommended = advice[1].split() if advice else []
        for hosts, flags in ((1, []), (2, recommended)):
            for epochs in range(FEWEST_EPOCHS, MOST_EPOCHS + 1):
                start = time.perf_counter()
                trials.launch(hosts, "train", "--epochs", epochs, *flags)
                wall, rows = time.perf_counter() - start, jobs.history(shop.output / "results")
                error = min(row["valid_mae_f"] for row in rows)
                training = sum(row["train_seconds"] for row in rows)
                figures = (
                    f"{1e3 * error:.1f} meV/Å in {wall:.1f} s, {training:.1f} s of it in steps"
                )
                yield " ".join([f"{hosts} hosts, {epochs} epochs", *flags]), figures
                if error <= STOCK_ERROR:
                    seconds.append(np.array([wall, training]))
                    break
    if len(seconds) == 2:
        yield "sooner by", "{:.2f} times, {:.2f} in steps".format(*seconds[0] / seconds[1])
