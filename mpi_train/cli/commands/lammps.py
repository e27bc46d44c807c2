"""The `lammps` command, which stands in for `lmp`."""

import sys
from pathlib import Path

from mpi_train.config.accept import Doubts
from mpi_train.config.lammps import LammpsConfig
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.errors import InputError, RunError
from mpi_train.inference.committee import find_models
from mpi_train.inference.evaluator import log_kernels
from mpi_train.inference.pieces import DomainPredictor, domain_predictor_on
from mpi_train.inference.prediction import load_models
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World
from mpi_train.session import Session
from mpi_train.workflows.lammps.engine import Quit
from mpi_train.workflows.lammps.fix_engine import FixEngine
from mpi_train.workflows.lammps.installation import (
    find_installation,
    flush_output,
    load_for_pair_style,
)
from mpi_train.workflows.lammps.pair_engine import PairEngine
from mpi_train.workflows.lammps.script import Script, read_commands
from mpi_train.workflows.lammps.syntax import Command
from mpi_train.workflows.lammps.translator import Translator


def run(session: Session, config: LammpsConfig) -> None:
    world = session.world
    commands = world.from_root(lambda: _read_input(config.input_file))
    world.on_root(find_installation)
    device = session.device_for(config)
    session.log.relay_warnings()
    engine = _start(world, config)
    try:
        models = Models(engine.group, device, config)
        Script(engine, Translator(engine, models.load, Doubts(config.accept))).run(commands)
    except Quit as request:
        if request.status:
            _fail(world, engine, _quit_error(request.status))
    except RunError as error:
        _fail(world, engine, error)
    engine.close()
    session.log.relay_warnings()


class Models:
    """Keeps the latest model, since a loop with `clear` names it again and again."""

    def __init__(self, group: Group, device: Device, config: LammpsConfig) -> None:
        self.group, self.device, self.config = group, device, config
        self._loaded: dict[tuple[Path, int], DomainPredictor] = {}

    def load(self, name: str) -> DomainPredictor:
        """The predictor of the model with that name. Collective."""
        version = self.group.from_root(lambda: _version_of(name))
        if version not in self._loaded:
            self._loaded.clear()
            ((description, model),) = load_models(self.group, [str(version[0])])
            logger.info(f"Model: {description}")
            self._loaded[version] = self.group.each(
                lambda: domain_predictor_on(self.device, model, self.config)
            )
            log_kernels(self.group, self._loaded[version].predictor.backend)
        return self._loaded[version]


def _version_of(name: str) -> tuple[Path, int]:
    path, *others = find_models([name])
    if others:
        raise InputError(f"{name} is a committee, and LAMMPS takes one model. Name one, as {path}.")
    return path.resolve(), path.stat().st_mtime_ns


def _read_input(file: str | None) -> list[Command]:
    commands = [] if file is None and sys.stdin.isatty() else read_commands(file)
    if file is None and not commands:
        raise InputError("lammps needs an input: python -m mpi_train lammps -in FILE")
    return commands


def _start(world: World, config: LammpsConfig) -> PairEngine | FixEngine:
    """Starts LAMMPS, with the model as a pair style if all ranks' builds allow it. Collective."""
    reasons = world.all_gather(load_for_pair_style())
    rank, reason = next(((rank, why) for rank, why in enumerate(reasons) if why), (0, None))
    cause = f"on {world.name_of(rank)}, {reason}" if reason else "--coupling fix is given"
    if config.coupling != "fix" and not reason:
        return PairEngine(world, config.arguments)
    if config.coupling == "pair":
        raise InputError(f"LAMMPS cannot take the model as a pair style: {cause}.")
    for flag in {"-partition", "-p"} & set(config.arguments):
        raise InputError(
            f"{flag} needs a LAMMPS that takes the model as a pair style, but {cause}."
        )
    logger.info(f"LAMMPS runs beside rank 0 and takes the model as a fix: {cause}.")
    return FixEngine(world, config.arguments)


def _quit_error(status: int) -> RunError:
    error = RunError(f"The input has quit with status {status}.")
    error.exit_status = status
    return error


def _fail(world: World, engine: PairEngine | FixEngine, error: RunError) -> None:
    """For an error that all ranks of the engine raise."""
    if engine.group.size < world.size:  # the other partitions know nothing of it
        flush_output()
        if engine.group.is_root:
            logger.error(f"On {world.name_of(world.rank)}: {error}")
        engine.group.wait_for_all()
        world.abort(error.exit_status)
    engine.close()
    raise error
