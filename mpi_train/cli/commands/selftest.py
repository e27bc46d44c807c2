"""`selftest`: every path on this device, checked and timed. This process never opens the card."""

import dataclasses
import importlib.util
import tempfile
import time
from pathlib import Path

from mpi_train.config.selftest import PATHS, SelftestConfig
from mpi_train.console import logger
from mpi_train.devices.child_process import Outcome, run_child
from mpi_train.diagnostics.selftest.report import REFERENCE, fault_of, report, summary
from mpi_train.errors import InputError, RunError
from mpi_train.files import explaining_write_errors, move_aside, write_whole

MEASURING = "mpi_train.diagnostics.selftest.measuring"  # which only the children import
REFERENCE_PART = 1 / 3  # of the time, at most
OVERDRAFT = 2  # times its share of the time is a path's limit, since most need less than theirs


def run(config: SelftestConfig) -> None:
    end, output = time.monotonic() + config.max_time, Path(config.output).expanduser()
    settings = dataclasses.asdict(config)
    outcomes: dict[str, Outcome] = {}
    with explaining_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    if output.is_file() and output.stat().st_size:
        move_aside(output, "a new report takes its place")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        shared = [settings, f"{temporary}/{REFERENCE}.npz"]

        def attempt(name: str, limit: float) -> Outcome:
            if limit <= 0:
                outcomes[name] = Outcome({}, "no time was left; raise --max_time")
            elif name == REFERENCE:
                outcomes[name] = run_child(f"{MEASURING}:reference", shared, limit)
            else:
                outcomes[name] = run_child(f"{MEASURING}:one_path", [*shared, name], limit)
            write_whole(output, report(outcomes, settings).encode())
            return outcomes[name]

        logger.info(f"Computing the CPU's results. All ends within {config.max_time / 60:.1f} min.")
        reference = attempt(REFERENCE, REFERENCE_PART * config.max_time)
        if "kind" not in reference.findings:
            kind = InputError if reference.is_bad_input else RunError
            cause = reference.failure.rstrip(".")
            raise kind(f"No device was opened: {cause}. The details are in {output}.")
        names = _paths_for(config, reference.findings["kind"])
        for number, name in enumerate(names):
            weights = [PATHS[other].time_weight for other in names[number:]]
            # At most half of the others' shares may be taken.
            share = weights[0] / sum(weights)
            limit = min(OVERDRAFT * share, (1 + share) / 2) * (end - time.monotonic())
            logger.info(f"{name} on {reference.findings['device']}")
            logger.info(f"  {fault_of(name, attempt(name, limit)) or 'ok'}")
    logger.info(f"Results:\n{summary(outcomes)}\nPlease attach {output} to your report.")
    if failed := [name for name in names if PATHS[name].is_ours and fault_of(name, outcomes[name])]:
        raise RunError(f"These paths did not pass: {', '.join(failed)}. {output} says why.")


def _paths_for(config: SelftestConfig, kind: str) -> list[str]:
    if config.paths:
        return [name for name in PATHS if name in config.paths]
    names = [name for name, path in PATHS.items() if kind in path.kinds]
    if importlib.util.find_spec("mattersim") is None:
        logger.info("Stock MatterSim is left out, since it is not installed")
        names.remove("stock")
    return names
