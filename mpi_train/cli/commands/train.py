"""The `train` command."""

import contextlib

from mpi_train.config.option import check_paths
from mpi_train.config.train import TrainConfig
from mpi_train.data.readers import find_sources
from mpi_train.devices.select import choose_precision
from mpi_train.parallel.exchange import uses_device_buffers
from mpi_train.parallel.world import World
from mpi_train.report.page import mark_the_end
from mpi_train.run_folder.checkpoints import Checkpoint
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.mirror import Mirroring
from mpi_train.run_folder.tracker import require_tracker
from mpi_train.session import Session
from mpi_train.startup.intake import with_kind_of_model
from mpi_train.startup.open_run import RunOpener
from mpi_train.startup.recipe.hosts import holds_here
from mpi_train.startup.resume import Found, find_run, settings_in_force, settings_to_continue
from mpi_train.startup.splits import Splits
from mpi_train.step.build import StepOptions
from mpi_train.training.job import Job
from mpi_train.training.population.run import Population
from mpi_train.training.population.starts import members_to_continue
from mpi_train.training.setup import Setup
from mpi_train.training.single_run import SingleRun
from mpi_train.training.spare_hosts import SpareHosts


def run(session: Session, config: TrainConfig) -> None:
    """Starts or continues the run in `config.save_path`, and takes it to its end. Collective."""
    world, folder = session.world, RunFolder.named(config.save_path)
    session.stop.max_time = config.max_time
    job: Job | None = None

    def write_end(status: str, message: str) -> None:
        if job is not None and job.writer.is_open:
            job.write_end(status, message)
        else:
            mark_the_end(folder, session.log.warnings, status, message)

    try:
        with world.freeing_groups(), session.recording_the_end(write_end):
            world.on_root(folder.claim_if_begun)
            config = check_before_training(world, config)
            world.on_root(lambda: _check_inputs_and_claim(config, folder))
            opener, found = opener_for(session, config, folder)
            # What is said of a new run's start is said only once.
            with session.log.warnings.about("job" if found.checkpoint else "run"):
                origin, splits = opener.open(found)
            recipe, apart = origin.identity.recipe, contextlib.ExitStack()
            mirror: Mirroring | None = found.mirror
            if recipe.spare_hosts and holds_here(recipe, world, opener.device):
                session.log.relay_warnings()
                spare = SpareHosts(session, recipe.spare_hosts, found.mirror)
                if spare.has_this_rank:
                    return spare.wait()
                apart.enter_context(spare.apart())
                mirror = mirror and spare
            with apart:
                job = _job_for(session, opener, origin, splits, mirror)
                job.run(is_new=origin.state is None)
    finally:
        folder.release()
        session.log.close()


def check_before_training(world: World, config: TrainConfig) -> TrainConfig:
    """What `train` and `check` refuse before any work. It adds nep.in's settings. Collective."""

    def checked_settings() -> TrainConfig:
        whole, folder = with_kind_of_model(config), RunFolder.named(config.save_path)
        # In a continued run, a stored setting may be what gives an option its effect.
        if config.overwrite or not folder.holding(("checkpoint*.pt",)):
            whole.refuse_options_without_effect()
        return whole

    world.each(lambda: check_paths(config, world.is_root) if world.host.is_root else None)
    return world.from_root(checked_settings)


def step_options(session: Session, config: TrainConfig) -> StepOptions:
    """With the precision that the device offers, before any trial of it. Collective."""
    world, device = session.world, session.device_for(config)
    rounding = f"--exchange_dtype {config.exchange_dtype}" * (config.exchange_dtype != "fp32")
    return StepOptions(
        world.each(lambda: choose_precision(device, config.wants_amp, config.amp_dtype)),
        config.backend,
        uses_device_buffers(world, device, config.mpi_buffers, rounding),
        session.stop.raise_if_signalled,
    )


def _check_inputs_and_claim(config: TrainConfig, folder: RunFolder) -> None:
    """Before a download or a long read."""
    require_tracker(config)
    held_out = (config.valid_data_path, config.test_data_path)
    for patterns in (config.train_data_path, config.replay_data_path, *held_out):
        if patterns:
            find_sources(patterns)
    folder.claim()


def opener_for(session: Session, config: TrainConfig, folder: RunFolder) -> tuple[RunOpener, Found]:
    """With the settings of the run that `folder` may hold. Collective."""
    world = session.world
    session.watchdog.activity = "the reading of the checkpoint"
    with session.log.warnings.about("run"):  # such as of a damaged checkpoint
        found = find_run(world, config, folder)
    # The stored settings decide the kind of job, its arithmetic and how its data is read.
    config = settings_to_continue(config, found, folder)
    if not (found.checkpoint and found.checkpoint.has_stepped):
        config = config.for_a_new_run()
    members = world.from_root(lambda: members_to_continue(config))
    config = config.with_population(members).with_starting_model()
    device, options = session.device_for(config), step_options(session, config)
    session.log.relay_warnings()
    session.watchdog.activity = "the reading of the data and the model"
    return RunOpener(world, device, config, folder, session.stop_if_asked, options), found


def _job_for(
    session: Session,
    opener: RunOpener,
    origin: Checkpoint,
    splits: Splits,
    mirror: Mirroring | None,
) -> Job:
    config = settings_in_force(opener.config, origin)
    setup = Setup(session, config, origin, splits, opener.options)
    if origin.state is None and not config.from_scratch:
        setup.state.progress.start = setup.baseline.start_row()
    trainee = (Population if config.population_mode else SingleRun)(setup, origin.state)
    return Job(setup, trainee, opener.folder, mirror)
