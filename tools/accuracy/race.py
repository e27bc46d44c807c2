"""Time to the error that MatterSim reaches on acac, on one core."""

import json
import re
import time

import numpy as np

from mpi_train.config.train import DEFAULT_MODEL
from mpi_train.model.pretrained import find_model
from tests import jobs
from tools.accuracy.runs import Rows, Workshop, command

STOCK_SCRIPT = "tools.accuracy.stock_script"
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


def fine_tuning(shop: Workshop) -> Rows:
    """Both whole commands, with the released weights and no flag but the epochs."""
    train, valid = shop.part("acac", 0, 450), shop.part("acac", 450, 500)
    log = shop.output / f"acac_stock_script_{shop.stock_epochs}.json"
    if not log.exists():
        flags = ["--train_data_path", train, "--valid_data_path", valid, "--device", "cpu"]
        flags += ["--load_model_path", find_model(DEFAULT_MODEL), "--epochs", shop.stock_epochs]
        start = time.perf_counter()
        printed = command(*flags, "--save_path", log.with_suffix(""), module=STOCK_SCRIPT)
        log.write_text(json.dumps([time.perf_counter() - start, printed]))
    seconds, printed = json.loads(log.read_text())
    errors = [float(error) for error in re.findall(r"val: .*MAE\(f\): ([\d.]+)", printed)]
    yield f"MatterSim, {len(errors)} epochs", f"{1e3 * min(errors):.1f} meV/Å in {seconds:.0f} s"
    for epochs in (1, 2, 3):
        run = shop.train(f"acac_tuned_{epochs}", train, epochs, "--valid_data_path", valid)
        error, share = run.history[-1]["valid_mae_f"], f"1/{seconds / run.wall_seconds:.0f}"
        yield f"{epochs} epochs", f"{1e3 * error:.1f} meV/Å in {run.wall_seconds:.1f} s, {share}"
