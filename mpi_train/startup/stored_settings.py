"""A continued run takes its stored value for each setting that is not given."""

from typing import Any

from mpi_train.config.given import is_given, ruled_out_by, with_fallbacks
from mpi_train.config.train import TrainConfig
from mpi_train.config.values import fields_of, option_of
from mpi_train.console import logger
from mpi_train.model.potential import SHAPE_OPTIONS
from mpi_train.run_folder.checkpoint_layout import Checkpoint

BY_RECIPE = "by_recipe"  # among a run's stored settings: those that the user left unset
SOAP, TUNING = "soap", "tuning"  # also among them: the fields of SoapSettings and of Tuning
RESULT_OPTIONS = tuple(
    name for name, field in fields_of(TrainConfig).items() if option_of(field).changes_result
)
# These decide the result too, but have their own rules for what counts as a change.
KEPT_OPTIONS = (
    *RESULT_OPTIONS,
    *SHAPE_OPTIONS,
    *("epochs", "load_model_path", "valid_data_path", "replay_data_path"),
)


def with_stored_settings(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """Raises InputError if a given setting cannot go with them."""
    stored: dict[str, Any] = checkpoint.identity.settings | {"epochs": checkpoint.planned_epochs}
    given = {name: getattr(config, name) for name in KEPT_OPTIONS if is_given(config, name)}
    taken = {
        name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        for name in KEPT_OPTIONS
        if name not in given and name not in ruled_out_by(given)
    }
    if config.valid_data_path and taken.get("valid_data_path"):
        del taken["valid_data_path"]  # the default test.xyz may be that file under a new name
    return with_fallbacks(config, taken)


def report_stored_settings(asked: TrainConfig, kept: TrainConfig, checkpoint: Checkpoint) -> None:
    """Those that differ from the defaults. The recipe's own choices are defaults too."""
    usual, by_recipe = asked.with_starting_model(), checkpoint.identity.settings[BY_RECIPE]
    flags = [
        f"--{name} {in_words(getattr(kept, name))}"
        for name in KEPT_OPTIONS
        if name not in by_recipe
        and getattr(kept, name) not in (getattr(asked, name), getattr(usual, name))
    ]
    if flags:
        logger.info(f"Keeping the run's stored settings in place of defaults: {', '.join(flags)}")


def in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return " ".join(value) or "unset"
    return "unset" if value is None else str(value)
