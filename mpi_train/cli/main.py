"""The entry point. It imports nothing slow, so that help is quick and early signals are caught."""

import gc
import importlib
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from mpi_train import __version__
from mpi_train.config.bench import BenchConfig
from mpi_train.config.distill import DistillConfig
from mpi_train.config.file_commands import DownloadConfig, ExampleConfig, TemplatesConfig
from mpi_train.config.flags import describe_flags, split_flags, values_from_flags
from mpi_train.config.lammps import LammpsConfig, with_lmp_flags_joined
from mpi_train.config.learn import LearnConfig
from mpi_train.config.option import check_paths, suggestion
from mpi_train.config.predict import PredictConfig
from mpi_train.config.properties import PropertiesConfig
from mpi_train.config.selftest import SelftestConfig
from mpi_train.config.train import TrainConfig
from mpi_train.console import printing_the_log
from mpi_train.devices.environment import keeping_freed_memory, prepare_environment
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, InputError, RunError
from mpi_train.launcher import NoMpi, launched_as, start_mpi
from mpi_train.stop_signals import StopRequest


class Command(NamedTuple):
    """Carried out by `run` in the module of the same name."""

    config_class: type
    purpose: str
    uses_mpi: bool
    bare_flag: str | None = None  # takes the words that come before any flag

    def flags_from(self, words: list[str]) -> list[str]:
        if self.config_class is LammpsConfig:
            return with_lmp_flags_joined(words)
        if self.bare_flag and words and not words[0].startswith("--"):
            return [self.bare_flag, *words]
        return words


COMMANDS = {
    "train": Command(TrainConfig, "Train or fine-tune a potential (the default).", True),
    "predict": Command(PredictConfig, "Predict energies, forces and stress.", True),
    "properties": Command(
        PropertiesConfig, "Compare models by elastic constants, phonons and more.", True
    ),
    "distill": Command(DistillConfig, "Train a small, fast student of a model.", True),
    "lammps": Command(LammpsConfig, "Run a LAMMPS input with a model, in place of lmp.", True),
    "learn": Command(LearnConfig, "Explore, ask for labels and train, round by round.", True),
    "bench": Command(BenchConfig, "Time a training step, beside stock MatterSim.", False),
    "check": Command(TrainConfig, "Test devices, link and data before a long job.", True),
    "selftest": Command(SelftestConfig, "Check and time every path on a device.", False),
    "download": Command(DownloadConfig, "Fetch released models for later use.", False, "--names"),
    "example": Command(
        ExampleConfig, "Write a small data set with its settings.", False, "--folder"
    ),
    "templates": Command(
        TemplatesConfig, "Write launch scripts, Slurm templates and labellers.", False, "--folder"
    ),
}


def run_program() -> int:
    """`main`, in a process of its own."""
    # Searching torch's many objects for cycles would take a third of a short job's time.
    gc.set_threshold(50_000)
    _prepare_streams()
    # These end a command as Ctrl-C does, so that it cleans up. `train` sets handlers of its own.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.default_int_handler)
    try:
        return main()
    except KeyboardInterrupt:
        print("Error: Interrupted.", file=sys.stderr, flush=True)
        return EXIT_FAILED
    finally:
        _drop_unwritable_output()
        if "triton" not in sys.modules:  # it would list its frozen objects as leaks
            gc.freeze()  # which spares the searches at the exit


def _prepare_streams() -> None:
    """A closed one gets the null device, or the next file to be opened would take its place."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115, PTH123
        getattr(sys, name).reconfigure(errors="backslashreplace")  # a locale may have no Å


def _drop_unwritable_output() -> None:
    """Python would try again as it exits, and then change the exit status to 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    is_first_rank = launched_as()[0] == 0
    try:
        name = words.pop(0) if words and not words[0].startswith("-") else "train"
        if name not in COMMANDS:
            raise InputError(f"Unknown command {name!r}. {suggestion(name, COMMANDS, 'one')}")
        if {"-h", "--help", "--version"} & set(words):
            if is_first_rank:
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so `--help | head` ends quietly
                print(f"mpi_train {__version__}" if "--version" in words else _help(name))
            return EXIT_FINISHED
        prepare_environment()
        with keeping_freed_memory():
            if COMMANDS[name].uses_mpi or (name == "bench" and _is_one_of_several_mpi_ranks()):
                return _run_on_all_ranks(name, words)
            if is_first_rank:
                _run_alone(name, words)
        return EXIT_FINISHED
    except RunError as error:
        # MPI is not running, so the ranks cannot agree on who speaks.
        if is_first_rank or isinstance(error, NoMpi):
            print(f"Error: {error}", file=sys.stderr, flush=True)
        else:
            time.sleep(2)  # a launcher ends all ranks once one fails, perhaps before rank 0 spoke
        return error.exit_status


def _is_one_of_several_mpi_ranks() -> bool:
    """`bench` needs MPI only to show scaling. torchrun's processes have none to join them."""
    _, ranks, variable = launched_as()
    return ranks > 1 and variable not in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")


def _run_on_all_ranks(name: str, words: list[str]) -> int:
    stop = StopRequest()
    if name in ("train", "distill", "learn"):
        stop.listen()
    start_mpi()
    if name == "lammps":
        from mpi_train.workflows.lammps.installation import load_for_pair_style

        load_for_pair_style()  # which must come before torch
    from mpi_train.cli.exit_status import run_command

    return run_command(name, words, stop)


def _run_alone(name: str, words: list[str]) -> None:
    command = COMMANDS[name]
    flags = split_flags(command.flags_from(words))
    with printing_the_log():
        config = command.config_class(**values_from_flags(command.config_class, flags))
        check_paths(config)
        module = importlib.import_module(f"mpi_train.cli.commands.{name}")
        (module.run_alone if name == "bench" else module.run)(config)


def _help(name: str) -> str:
    lines = [f"Usage: [mpirun -np N] python -m mpi_train {name} [flags]", "", "Commands:"]
    lines += [f"  {other:<12}{command.purpose}" for other, command in COMMANDS.items()]
    if COMMANDS[name].config_class is TrainConfig:
        lines += [
            "",
            "A flag beats mpi_train.toml (or the file of --config FILE), whose keys are the flags'",
            "names. Flags take _ or -. Times are written as 90s, 30m or 12h.",
        ]
    if name == "predict":
        lines += [
            "",
            "Keys, units and the other options that `train` has too, except --load_model_path,",
            "are also taken from mpi_train.toml (or the file of --config FILE). A flag beats it.",
            "Its units are for the training's own files. Other files need them as flags.",
        ]
    return "\n".join([*lines, describe_flags(COMMANDS[name].config_class)])
