"""The `check` command: all that can be known before a long job, as text for a bug report."""

import math
import platform
from pathlib import Path

from mpi_train import __version__
from mpi_train.cli.commands.train import check_before_training, opener_for, step_options
from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.devices.select import choose_precision
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import log_kernels
from mpi_train.model.files import model_from, read_model
from mpi_train.model.potential import Potential
from mpi_train.model.pretrained import find_model
from mpi_train.optim.optimizer import RULES
from mpi_train.parallel.link import measure_link
from mpi_train.parallel.world import World
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.tracker import require_tracker
from mpi_train.session import Session
from mpi_train.startup.device_checks import StepCheck, require_working_rule
from mpi_train.startup.intake import review_data, starting_point
from mpi_train.startup.open_run import RunOpener
from mpi_train.startup.recipe.choice import Measured, choose_recipe, recipe_table
from mpi_train.startup.recipe.defaults import optimizer_of
from mpi_train.startup.recipe.host_timing import measure_hosts
from mpi_train.startup.recipe.plan import Measurements, Plan, forecast
from mpi_train.startup.resume import Found, settings_in_force
from mpi_train.tables import format_table


class _UntouchedFolder(RunFolder):
    def decide_overwrite(self, is_asked: bool, is_restart: bool) -> bool:
        return is_asked  # and leaves no mark for a restart


def run(session: Session, config: TrainConfig) -> None:
    world, log = session.world, session.log
    config = check_before_training(world, config)
    logger.info(
        f"mpi_train {__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    train = recipe = None
    if config.train_data_path:
        world.on_root(lambda: require_tracker(config))
        folder = _UntouchedFolder(Path(config.save_path).expanduser())
        opener, found = opener_for(session, config, folder)
        config, recipe, model, train = _open_as_train_would(opener, found)
        options = opener.options
        logger.info(recipe_table(recipe))
    else:
        config = config.with_starting_model()
        model = _model_without_data(world, config)
        options = step_options(session, config)
    device = session.device_for(config)
    test = world.each(lambda: StepCheck(model, device))
    _report_self_tests(world, test, config)
    log.relay_warnings()

    link = measure_link(world)
    logger.info(
        f"Link between the {world.host_count} hosts: {1e6 * link.latency:,.0f} µs, "
        f"{8e-6 * link.bandwidth:,.0f} Mbit/s each way"
        if link
        else "All ranks are on one host, so no link is in use"
    )
    log_kernels(world, world.each(lambda: test.backend(options.precision, config.backend)))
    world.each(lambda: test.require(options.precision, config.backend))
    if (rule := optimizer_of(config)) in RULES:
        error = max(world.all_gather(world.each(lambda: require_working_rule(rule, device))))
        logger.info(f"Updates with {rule} against the CPU's in float64: relative error {error:.0e}")
    if train is None or recipe is None:
        logger.info("Give --train_data_path for the data's review and the expected step time")
    elif config.optimizer == "snes" or config.population_mode:
        logger.info("A population hardly uses the link, so no step time is forecast")
    else:
        _report_speed(measure_hosts(world, device, config, options, model, train), recipe)
    log.relay_warnings()


def _open_as_train_would(
    opener: RunOpener, found: Found
) -> tuple[TrainConfig, Recipe, Potential, Subset]:
    """The settings in force, the start and the training frames. It writes no run. Collective."""
    world, config = opener.world, opener.config
    if found.checkpoint and (opened := opener.saved_run(found.checkpoint)):
        logger.info(f"`train` would continue the run in {opener.folder.path}")
        saved, splits = opened
        model = world.each(lambda: model_from(saved.start, "the starting model"))
        return settings_in_force(config, saved), saved.identity.recipe, model, splits.train
    model, splits, _ = review_data(world, opener.device, config)
    measured = Measured(planned=opener.plan(config, model, splits.train))
    return config, choose_recipe(config, splits.train, measured), model, splits.train


def _model_without_data(world: World, config: TrainConfig) -> Potential:
    """Devices and links can be checked before there is a model. Collective."""
    try:
        if name := config.load_model_path:
            world.on_root(lambda: read_model(find_model(name)))
    except InputError as error:
        if world.is_root:
            logger.warning(f"{error} `train` will stop at this. Going on with the 1M shape.")
        config = TrainConfig()
    return starting_point(world, config)[0]


def _report_self_tests(world: World, test: StepCheck, config: TrainConfig) -> None:
    def judge_all() -> list[str]:
        try:
            mixed = choose_precision(test.device, True, config.amp_dtype, warns=False)
        except InputError:
            mixed = None
        return [
            str(test.judge(precision, kernels)) if precision else "none"
            for precision in (FULL_PRECISION, mixed)
            for kernels in ("plain", config.kernels)
        ]

    rows = world.gather([str(world.rank), *world.each(judge_all)])
    header = ["rank", "fp32, plain", "fp32, fused", "AMP, plain", "AMP, fused"]
    logger.info(
        "A training step against the CPU's in float64 (relative error):\n"
        + format_table(header, rows)
    )


def _report_speed(measured: Measurements, recipe: Recipe) -> None:
    hosts = tuple(n for n in range(len(measured.hosts)) if n not in recipe.spare_hosts)
    batch_size = min(recipe.batch_size, measured.frames)
    epoch = forecast(
        measured, Plan(hosts, batch_size, recipe.exchange_dtype, recipe.sync_every)
    ).epoch
    rows = [
        [
            number,
            f"{1e3 * own.fixed:,.1f}",
            f"{1e6 * own.per_edge:,.2f}",
            f"{1e3 * own.update:,.1f}",
        ]
        for number, own in enumerate(measured.hosts)
    ]
    header = ["host", "fixed, ms", "per edge, µs", "update, ms"]
    logger.info(f"What a step costs:\n{format_table(header, rows)}")
    step = epoch / math.ceil(measured.frames / batch_size)
    logger.info(
        f"Expected at --batch_size {batch_size}: {1e3 * step:,.0f} ms a step, "
        f"{epoch:,.1f} s an epoch"
    )
