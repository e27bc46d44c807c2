"""Choosing a new run's recipe, with a reason for each value. A continued run keeps its own."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from mpi_train import __version__
from mpi_train.config.given import is_given, with_fallbacks
from mpi_train.config.option import in_words
from mpi_train.config.resolved import RECIPE_OPTIONS, Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.model.record import DRIFT_LIMIT
from mpi_train.optim.schedule import FIRST_PLAN, epochs_before_decay
from mpi_train.optim.soap import SoapSettings
from mpi_train.startup.drift import SAFE_DRIFT
from mpi_train.startup.holding_out import is_small
from mpi_train.startup.recipe import defaults
from mpi_train.startup.recipe.learning_rate import Rate, default_rate
from mpi_train.startup.recipe.plan import PLANNED_OPTIONS, Plan, Planned
from mpi_train.startup.recipe.soap_settings import batch_growth, momentum_on_hosts, soap_settings
from mpi_train.tables import format_table


class Measured(NamedTuple):
    rate: Rate | None = None  # from the trials
    planned: Planned | None = None
    is_sharp: bool = False  # whether steps follow the data's weak axes
    earlier_drift: float = 0.0  # eV/Å, on the start's record


NOTHING = Measured()  # enough for timing a step


def choose_recipe(config: TrainConfig, train: Subset, measured: Measured = NOTHING) -> Recipe:
    """Every default, for the options that `config` leaves open. All ranks find the same."""
    given = given_options(config)
    usual, optimizer = defaults.defaults_for(config), defaults.optimizer_of(config)
    purpose = "new weights" if config.from_scratch else "fine-tuning"
    reasons = {"optimizer": f"the default for {purpose}"}
    if measured.planned:
        config = as_one_host(config, train, measured.planned.plan)

    def choose(name: str, default: Any, reason: str = "", matters: bool = True) -> Any:
        if default and matters:
            reasons[name] = reason or f"the default for {purpose} with {optimizer}"
        return default if getattr(config, name) is None else getattr(config, name)

    batch_size = choose("batch_size", *defaults.explained_batch_size(config, train))
    lr = choose("lr", *default_rate(config, train, measured.rate))
    decays, is_whitened = defaults.decays_to_the_end(config), defaults.is_whitened(config)
    growth = usual.energy_loss_growth if decays else 1.0
    grows = growth > 1 and config.include_energy
    soap = soap_settings(config, train, measured.is_sharp) if is_whitened else SoapSettings()
    if (larger := batch_growth(config, train)) > 1:
        reasons["soap_search_interval"] = f"the batch is {larger:.2g} times the default"
    if measured.is_sharp:
        sharper = "soap_momentum", "soap_damping", "soap_pull"
        reasons |= dict.fromkeys(sharper, "a short trial halves the error")
    energy_loss_growth = choose("energy_loss_growth", growth, matters=grows)
    part = usual.energy_delta_part if energy_loss_growth > 1 and config.include_forces else 1.0
    energy_delta = choose(
        "energy_huber_delta", part * config.huber_delta, matters=part != 1 and config.include_energy
    )
    keep_general = choose("keep_general", usual.keep_general)
    # A pull to one start would make a committee's members alike.
    pulls = keep_general and config.population_mode != "committee"
    steady_steps, chooses_length = 0, defaults.chooses_length(config)
    if chooses_length:
        steps = epochs_before_decay(FIRST_PLAN) * math.ceil(len(train.rows) / batch_size)
        steady_steps = min(max(steps, usual.fewest_steady_steps), defaults.SHORT_RUN_STEPS)
        reasons["most_epochs"] = "without --epochs, the run ends once more work no longer pays"
    has_own_validation = chooses_length and not config.has_validation
    is_open = config.population_mode == "committee" and config.resample is None
    recipe = Recipe(
        optimizer=optimizer,
        batch_size=batch_size,
        lr=lr,
        scheduler=choose("scheduler", usual.scheduler, "for --step_size" * bool(config.step_size)),
        step_size=choose("step_size", usual.step_size, matters=not decays),
        max_gradient_norm=choose("max_gradient_norm", usual.max_gradient_norm),
        weight_decay=choose("weight_decay", usual.weight_decay),
        outer_steps=choose("outer_steps", usual.outer_steps),
        force_error=choose("force_error", usual.force_error),
        energy_loss_growth=energy_loss_growth,
        energy_huber_delta=energy_delta,
        keep_general=keep_general,
        exchange_dtype=config.exchange_dtype,
        sync_every=config.sync_every,
        most_epochs=defaults.most_epochs(config),
        steady_steps=steady_steps,
        least_gain=usual.least_gain,
        # A population's members are compared on the validation frames to the end.
        takes_held_out=has_own_validation and is_small(len(train.rows)) and not config.population,
        scored_energy_weight=energy_loss_growth,
        prefers_late_epochs=decays,
        records_drift=not config.from_scratch and config.model != "nep",
        drift_target=_drift_target(measured.earlier_drift) if pulls else 0.0,
        warm_up_part=defaults.WARM_UP_PART,
        longest_warm_up=defaults.LONGEST_WARM_UP,
        outer_steps_interval=defaults.OUTER_INTERVAL,
        outer_steps_lr=defaults.OUTER_LR,
        outer_steps_momentum=defaults.OUTER_MOMENTUM,
        soap_momentum=soap.momentum,
        soap_damping=soap.damping,
        soap_covariance_interval=soap.covariance_interval,
        soap_search_interval=soap.search_interval,
        soap_pull=soap.pull,
        highest_local_rate=defaults.highest_local_rate(config),
        layer_rates=optimizer in ("muon", "soap") and not is_whitened,
        resample=choose("resample", not config.from_scratch, matters=is_open),
        release=__version__,
        given=given,
        reasons=reasons | dict.fromkeys(given, "given"),  # after each `choose`
    )
    if planned := measured.planned:
        if config.batch_size and "batch_size" not in given:
            recipe.reasons["batch_size"] = "the plan"
        most = math.ceil(recipe.most_epochs * planned.epochs) if chooses_length else None
        recipe = replace(recipe, update_batch=batch_size, most_epochs=most or recipe.most_epochs)
        recipe = with_plan(recipe, planned)
    if recipe.batch_size > len(train.rows):
        recipe.reasons["batch_size"] += f", but the data has only {len(train.rows)} frames"
    return recipe


def as_one_host(config: TrainConfig, train: Subset, plan: Plan) -> TrainConfig:
    """Local steps imitate one host with its own batch, so the other rules need not know of them."""
    values: dict[str, Any] = {"exchange_dtype": "fp32", "sync_every": 1}
    if config.batch_size or plan.update_batch != defaults.explained_batch_size(config, train)[0]:
        values["batch_size"] = plan.update_batch
    return with_fallbacks(config, values)


def with_plan(recipe: Recipe, planned: Planned) -> Recipe:
    """What is counted in steps then takes as many frames as before."""
    plan, part = planned.plan, recipe.batch_size / planned.plan.batch_size
    values = {name: getattr(plan, name) for name in PLANNED_OPTIONS}
    changed = [name for name in values if values[name] != getattr(recipe, name)]
    reasons = {name: "the plan" for name in changed if name not in recipe.given}
    return replace(
        recipe,
        **values,
        soap_momentum=momentum_on_hosts(recipe, len(plan.hosts) if plan.is_local else 1),
        steady_steps=math.ceil(recipe.steady_steps * part),
        longest_warm_up=math.ceil(recipe.longest_warm_up * part),
        hosts=list(planned.names),
        spare_hosts=[number for number in range(len(planned.names)) if number not in plan.hosts],
        host_speeds=list(planned.speeds),
        reasons=recipe.reasons | reasons,
    )


def _drift_target(earlier: float) -> float:
    """A round takes a part of the room below the limit, but always enough to learn something."""
    room = math.sqrt(1 - (earlier / DRIFT_LIMIT) ** 2) if earlier <= DRIFT_LIMIT else 1.0
    return SAFE_DRIFT * max(room, 1 / 2)


def given_options(config: TrainConfig) -> list[str]:
    """Those that are not left to the recipe. A workflow may have set some in the user's place."""
    return [
        name
        for name in RECIPE_OPTIONS
        if is_given(config, name) or getattr(config, name) != getattr(TrainConfig, name)
    ]


def recipe_table(recipe: Recipe) -> str:
    """For the log. summary.json also has the values that are the same in most runs."""
    rows = [
        [name, f"{value:g}" if isinstance(value, float) else in_words(value), reason]
        for name, value in vars(recipe).items()
        if (reason := recipe.reasons.get(name))
    ]
    return "The run's recipe:\n" + format_table(["setting", "value", "why"], rows)
