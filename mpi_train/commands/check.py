"""The `check` command: all that can be known before a long job, as text for a bug report."""

import platform

from mpi_train import __version__
from mpi_train.calibration.initial_weights import new_model
from mpi_train.calibration.sample import draw_sample
from mpi_train.checks.batch_advice import MORE_EPOCHS, advised_batch_size
from mpi_train.checks.device_optimizer import require_working_rule
from mpi_train.checks.device_step import SelfTest
from mpi_train.checks.forecast import Forecast, Forecaster, Timing
from mpi_train.checks.link_choice import best_settings
from mpi_train.commands.train import check_before_training, step_options
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.distributed_read import GraphBuilder
from mpi_train.data.loading import DataLoader
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.devices.select import choose_precision
from mpi_train.errors import InputError
from mpi_train.evaluation.distributed import broadcast_model
from mpi_train.evaluation.placement import log_kernels
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.pretrained import find_model
from mpi_train.model.shape import ModelShape
from mpi_train.model.stock_files import read_model
from mpi_train.optim.optimizer import RULES
from mpi_train.parallel.link_model import Link, LinkSettings
from mpi_train.parallel.link_probe import measure_link
from mpi_train.parallel.world import World
from mpi_train.session import Session
from mpi_train.startup.recipe import DEFAULT_OPTIMIZER
from mpi_train.startup.splits import load_splits
from mpi_train.startup.starting_model import shape_for
from mpi_train.step.build import StepOptions
from mpi_train.tables import format_table

POOR_EFFICIENCY = 0.6


def run(session: Session, config: TrainConfig) -> None:
    world, log = session.world, session.log
    check_before_training(world, config)
    config = config.with_starting_model()
    logger.info(
        f"mpi_train {__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    device = session.device_for(config)
    options = step_options(session, config)
    loaded = world.on_root(lambda: _load_model(config))
    shape = world.from_root(lambda: _shape(config, loaded))
    test = world.each(lambda: SelfTest(shape, device))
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
    if (rule := config.optimizer or DEFAULT_OPTIMIZER) in RULES:
        error = max(world.all_gather(world.each(lambda: require_working_rule(rule, device))))
        logger.info(f"Updates with {rule} against the CPU's in float64: relative error {error:.0e}")
    if config.train_data_path:
        _check_data_and_speed(world, config, device, options, shape, loaded, link)
    else:
        logger.info("Give --train_data_path for the data's summary and the expected step time")
    log.relay_warnings()


def _load_model(config: TrainConfig) -> M3GNet | None:
    if config.load_model_path is None:
        return None
    try:
        return read_model(find_model(config.load_model_path))
    except InputError as error:
        logger.warning(f"{error} `train` will stop at this. The check goes on with the 1M shape.")
        return None


def _shape(config: TrainConfig, loaded: M3GNet | None) -> ModelShape:
    if loaded is None:
        return ModelShape() if config.load_model_path else shape_for(config, None)
    return shape_for(config, loaded.shape)


def _report_self_tests(world: World, test: SelfTest, config: TrainConfig) -> None:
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


def _check_data_and_speed(
    world: World,
    config: TrainConfig,
    device: Device,
    options: StepOptions,
    shape: ModelShape,
    loaded: M3GNet | None,
    link: Link | None,
) -> None:
    config = config.with_population()
    graphs = GraphBuilder(shape.cutoff, shape.max_z, True, config.skip_bad_frames)
    splits = load_splits(DataLoader(world, config, graphs, config.cache_path), config)
    if config.optimizer == "snes" or config.population_mode:
        logger.info("A population hardly uses the link, so no step time is forecast")
        return
    train = splits.train
    model = broadcast_model(
        world, lambda: loaded or new_model(shape, draw_sample(train), config.seed)
    )

    forecaster = Forecaster(world, device, config, options, model, train)
    own_size = forecaster.state.settings.batch_size
    advised = max(own_size, advised_batch_size(world, device, train, config))
    present = LinkSettings(config.exchange_dtype, config.sync_every)
    for batch_size in sorted({own_size, advised}):
        timing = forecaster.time(batch_size)
        best = best_settings(forecaster, timing, link, config)
        expected = forecaster.expect(timing, link, best if config.slow_link else present)
        _report_forecast(timing, expected, batch_size)

    flags = [f"--batch_size {advised}"] * (advised != own_size) + best.flags_beyond(present)
    if flags:
        logger.info(f"Recommended for these hosts: {' '.join(flags)}")
        if advised != own_size:
            logger.info(MORE_EPOCHS)
    elif timing.ideal / expected.step < POOR_EFFICIENCY:
        logger.warning("These ranks are poorly used. Try a larger --batch_size, or fewer ranks.")


def _report_forecast(timing: Timing, expected: Forecast, batch_size: int) -> None:
    speeds = ", ".join(f"{speed:,.0f}" for speed in timing.speeds)
    logger.info(
        f"Expected at --batch_size {batch_size}: {1e3 * expected.step:,.0f} ms a step, "
        f"{expected.step * timing.steps_per_epoch:,.1f} s an epoch, "
        f"efficiency {timing.ideal / expected.step:.0%}\n"
        f"  compute {1e3 * expected.compute:,.0f} ms, exchange {1e3 * expected.exchange:,.0f} ms\n"
        f"  edges a second, by rank: {speeds}"
    )
