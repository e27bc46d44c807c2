"""The plan for a job's hosts: when one is made, its line in the log, and its part of the recipe."""

from collections.abc import Callable

from mpi_train.config.given import is_given
from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.parallel.world import World, is_fault_tolerant
from mpi_train.startup.recipe import defaults
from mpi_train.startup.recipe.plan import (
    PLANNED_OPTIONS,
    Given,
    Measurements,
    Plan,
    Planned,
    choose_plan,
    forecast,
    forecast_alone,
    keeps_the_result,
    plain_exchange_seconds,
    plain_plan,
)


def names_of_hosts(world: World, device: Device) -> list[str]:
    """With their ranks' devices. A stored plan holds while these stay. Collective."""
    kinds = world.host.all_gather(device.kind)
    own = f"{world.host_names[world.rank]}: {', '.join(kinds)}" if world.host.is_root else ""
    return list(filter(None, world.all_gather(own)))


def holds_here(recipe: Recipe, world: World, device: Device) -> bool:
    """Whether a stored plan does. Collective."""
    is_allowed = not (recipe.spare_hosts and is_fault_tolerant())
    return recipe.hosts == names_of_hosts(world, device) and is_allowed


def left_as_given(config: TrainConfig, has_device_buffers: bool, stored: Recipe | None) -> Given:
    """Of a continued run, `config` has the stored values."""
    earlier = stored.given if stored else []
    names = [name for name in PLANNED_OPTIONS if is_given(config, name) or name in earlier]
    values = {name: getattr(config, name) for name in names}
    if has_device_buffers:  # values are rounded on the host
        values["exchange_dtype"] = "fp32"
    update_batch = stored.update_batch if stored else defaults.defaults_for(config).batch_size
    # Under ULFM, any host may have to take over.
    return Given(**values, update_batch=update_batch, all_hosts=is_fault_tolerant())


def plan_for_the_job(
    world: World,
    device: Device,
    config: TrainConfig,
    train: Subset,
    given: Given,
    measure: Callable[[], Measurements] | None,
) -> Planned:
    """It logs the plan. Without `measure`, the run has none. Collective."""
    names = names_of_hosts(world, device) if measure else []
    if measure is None or (world.host_count == 1 and not world.any(device.is_accelerator)):
        default = defaults.explained_batch_size(config, train)[0]
        hosts = 1 if config.population_mode else world.host_count  # of one model, if possible
        return Planned(plain_plan(hosts, len(train.rows), default, given), names)
    measured = measure()
    plan = world.from_root(lambda: choose_plan(measured, given))
    logger.info(plan_in_words(plan, measured, given, [name.rpartition(":")[0] for name in names]))
    edges = plan.update_batch * measured.edges
    speeds = tuple(1 / measured.hosts[number].step(edges) for number in plan.hosts)
    return Planned(plan, names, speeds, forecast(measured, plan).epochs)


def plan_in_words(plan: Plan, measured: Measurements, given: Given, names: list[str]) -> str:
    count, everyone = len(plan.hosts), len(measured.hosts)
    expected, alone = forecast(measured, plan), forecast_alone(measured, given)
    gain = alone.seconds / expected.seconds
    hosts = "1 host" if everyone == 1 else f"{count} of {everyone} hosts"
    words = f"Plan: {hosts}, batch {plan.batch_size}"
    if plan.is_local:
        words += f" ({plan.update_batch} per host), {plan.exchange_dtype} on the link"
        words += f" after at most {plan.sync_every} local steps"
    elif count > 1:
        words += f", {plan.exchange_dtype} on the link at every step"
    if count > 1:
        words += (
            f". Expected: an epoch is {alone.epoch / expected.epoch:.2f} times as fast as on one "
            f"host, and the same error comes {gain:.2f} times as soon"
        )
    if expected.epochs >= 1.05:
        words += f". Allow {expected.epochs:.1f} times the epochs of the default batch"
    fixed = [f"--{name} {own}" for name in PLANNED_OPTIONS if (own := getattr(given, name))]
    fixed += ["all hosts, for ULFM"] * given.all_hosts
    if fixed:
        words += f". As given: {', '.join(fixed)}"
    is_exact = plan.exchange_dtype == "fp32" and not plan.is_local
    if everyone > 1 and keeps_the_result(measured) and is_exact:
        return f"{words}. These are CPUs on a fast link, so the result is that of one host."
    if count < everyone:
        spare = ", ".join(name for number, name in enumerate(names) if number not in plan.hosts)
        step = measured.default_steps[0]
        words += (
            f". {spare} would not shorten the training: an exchange takes "
            f"{1e3 * plain_exchange_seconds(measured):,.0f} ms, a step {1e3 * step:,.0f} ms, and "
            f"an epoch has {-(-measured.frames // plan.batch_size):,} steps"
        )
    if gain < 0.95 and not fixed:
        words += ". The first host always trains, so list the fastest one first"
    return f"{words}."
