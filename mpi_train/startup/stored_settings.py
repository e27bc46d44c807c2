"""A continued run takes its stored value for each setting that is not given."""

from typing import Any

from mpi_train.config.given import is_given, ruled_out_by, with_fallbacks
from mpi_train.config.option import fields_of, in_words, option_of
from mpi_train.config.resolved import RECIPE_OPTIONS, Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.model.potential import SHAPE_OPTIONS
from mpi_train.run_folder.checkpoint_layout import Checkpoint

RESULT_OPTIONS = tuple(
    name for name, field in fields_of(TrainConfig).items() if option_of(field).changes_result
)
# These decide the result too, but have their own rules for what counts as a change.
KEPT_OPTIONS = (
    *RESULT_OPTIONS,
    *SHAPE_OPTIONS,
    *("epochs", "load_model_path", "valid_data_path", "replay_data_path"),
)


def stored_options(checkpoint: Checkpoint) -> dict[str, Any]:
    identity = checkpoint.identity
    return identity.settings | identity.recipe.options | {"epochs": checkpoint.planned_epochs}


def with_stored_settings(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """Raises InputError if a given setting cannot go with them."""
    stored = stored_options(checkpoint)
    given = {name: getattr(config, name) for name in KEPT_OPTIONS if is_given(config, name)}
    taken = {
        name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name]
        for name in KEPT_OPTIONS
        if name not in given and name not in ruled_out_by(given)
    }
    if config.valid_data_path and taken.get("valid_data_path"):
        del taken["valid_data_path"]  # the default test.xyz may be that file under a new name
    return with_fallbacks(config, taken)


def unusual_flags(config: TrainConfig, recipe: Recipe, *usual: TrainConfig) -> str:
    """For the kept options that none of `usual` has. The recipe's own choices are usual too."""
    return ", ".join(
        f"--{name} {in_words(value)}"
        for name in dict.fromkeys(KEPT_OPTIONS)
        if (name in recipe.given or name not in RECIPE_OPTIONS)
        and (value := getattr(config, name)) not in [getattr(own, name) for own in usual]
    )
