"""Whether a command continues the run in its folder, starts one, or must be refused.

A continued run takes its stored value for each setting that is not given.
"""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mpi_train.config.given import is_given, ruled_out_by, with_fallbacks
from mpi_train.config.option import fields_of, in_words, option_of
from mpi_train.config.resolved import RECIPE_OPTIONS, Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import NEP_MODEL
from mpi_train.launcher import is_automatic_restart
from mpi_train.model.files import kind_of_model, model_digest, read_model
from mpi_train.model.potential import SHAPE_OPTIONS, Potential, given_shape
from mpi_train.optim.schedule import DECAYING_TO_THE_END
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import Checkpoint, decode, encode, read_checkpoint
from mpi_train.run_folder.folder import BEST_MODEL, MEMBERS, MODEL_FILES, RunFolder
from mpi_train.run_folder.mirror import Mirror
from mpi_train.startup import upgrade
from mpi_train.startup.recipe.choice import given_options

RESULT_OPTIONS = tuple(
    name for name, field in fields_of(TrainConfig).items() if option_of(field).changes_result
)
# These decide the result too, but have their own rules for what counts as a change.
KEPT_OPTIONS = (
    *RESULT_OPTIONS,
    *SHAPE_OPTIONS,
    *("model", "epochs", "load_model_path", "valid_data_path", "replay_data_path"),
)


class Found(NamedTuple):
    checkpoint: Checkpoint | None  # of the run to continue
    owns_folder: bool  # whether the folder's files are that run's
    overwrites: bool
    mirror: Mirror | None


def settings_to_continue(config: TrainConfig, found: Found, folder: RunFolder) -> TrainConfig:
    """A run that never took a step passes nothing on: its settings may be why it did not."""
    checkpoint = found.checkpoint
    if checkpoint is None or not checkpoint.has_stepped:
        return config
    try:
        kept = _with_stored_settings(config, checkpoint)
    except InputError as error:
        stored = _stored_options(checkpoint)
        given = {name: stored[name] for name in RESULT_OPTIONS if is_given(config, name)}
        conflict = f"a given setting conflicts with a stored one ({str(error).rstrip('.')})"
        raise refusal(_differences(given, config) or [conflict], folder) from None
    if flags := unusual_flags(
        kept, checkpoint.identity.recipe, config, config.with_starting_model()
    ):
        logger.info(f"Keeping the run's stored settings in place of defaults: {flags}")
    return kept


def _stored_options(checkpoint: Checkpoint) -> dict[str, Any]:
    identity = checkpoint.identity
    return identity.settings | identity.recipe.options | {"epochs": checkpoint.given_epochs}


def _with_stored_settings(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """Raises InputError if a given setting cannot go with them."""
    stored = _stored_options(checkpoint)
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


def settings_in_force(config: TrainConfig, checkpoint: Checkpoint) -> TrainConfig:
    """With the run's recipe for the options that are not given, as config.toml has them."""
    chosen = checkpoint.identity.recipe.options.items()
    return with_fallbacks(config, {name: own for name, own in chosen if not is_given(config, name)})


def find_run(world: World, config: TrainConfig, folder: RunFolder) -> Found:
    """The newest checkpoint in the folder or its mirror, unless overwritten. Collective."""
    mirror = Mirror(world, config.mirror_path, folder) if config.mirror_path else None
    if world.from_root(lambda: folder.decide_overwrite(config.overwrite, is_automatic_restart())):
        return Found(None, owns_folder=False, overwrites=True, mirror=mirror)

    def read() -> bytes:
        found = read_checkpoint(folder.path)
        return encode(found) if found else b""

    content = world.broadcast_bytes(world.on_root(read) or b"")
    checkpoint = decode(content, "rank 0's checkpoint") if content else None
    if mirror is not None:
        checkpoint = upgrade.in_first_mirror(mirror, mirror.newest(checkpoint))
    if checkpoint is None:
        world.on_root(lambda: _require_unused(folder))
    else:
        checkpoint = upgrade.with_layout(checkpoint)
    return Found(checkpoint, owns_folder=bool(content), overwrites=False, mirror=mirror)


def _require_unused(folder: RunFolder) -> None:
    found = folder.holding((*MODEL_FILES, "checkpoint*.pt"))
    if found:
        names = ", ".join(path.name for path in found[:4])
        raise InputError(
            f"{folder.path} holds {names}, but no whole checkpoint to continue from. Choose "
            "another --save_path, or pass --overwrite to move those files aside."
        )


def setting_changes(checkpoint: Checkpoint, start: Potential, config: TrainConfig) -> list[str]:
    """Those that would alter the result, in words. On rank 0, which can see the files."""
    stored, recipe = _stored_options(checkpoint), checkpoint.identity.recipe
    before = {name: stored[name] for name in RESULT_OPTIONS}
    # What was left to the recipe then and now stays as it was, whatever the rules have become.
    for name in recipe.options.keys() - {*recipe.given, *given_options(config)}:
        del before[name]
    for name in checkpoint.identity.review.get("open_options", ()):
        del before[name]
    if before["slow_link"] is None and config.slow_link is not None:  # it was left to the default
        before["slow_link"] = bool(recipe.hosts)
    before |= {name: getattr(start.shape, name, None) for name in given_shape(config)}
    before |= {"model": kind_of_model(start)} if config.model else {}
    changes = _differences(before, config)
    if _shortens_the_decay(checkpoint, config) and checkpoint.has_reached(config.epochs):
        changes.append(
            f"--epochs was {checkpoint.planned_epochs} and is now {config.epochs}, which the run "
            "has already reached"
        )
    if stored["load_model_path"] and _is_another_model(checkpoint, start, config):
        changes.append(
            f"--load_model_path was {stored['load_model_path']}, and {config.load_model_path} "
            "is not the model that it named then"
        )
    return changes


def report_lowered_epochs(checkpoint: Checkpoint, config: TrainConfig) -> None:
    if _shortens_the_decay(checkpoint, config):
        logger.info(
            f"--epochs is lowered from {checkpoint.planned_epochs} to {config.epochs}. From here "
            "on, the learning rate is that of a schedule which decays to the new end."
        )


def _shortens_the_decay(checkpoint: Checkpoint, config: TrainConfig) -> bool:
    decays = checkpoint.identity.recipe.scheduler in DECAYING_TO_THE_END
    return decays and (config.epochs or math.inf) < checkpoint.planned_epochs


def _differences(before: dict[str, Any], config: TrainConfig) -> list[str]:
    return [
        f"--{name} was {in_words(value)} and is now {in_words(getattr(config, name))}"
        for name, value in before.items()
        if _as_stored(value) != _as_stored(getattr(config, name))
    ]


def _as_stored(value: Any) -> Any:
    return json.loads(json.dumps(value))


def _is_another_model(checkpoint: Checkpoint, start: Potential, config: TrainConfig) -> bool:
    """The checkpoint holds the starting model, so its file may have moved or gone since."""
    if config.load_model_path is None or not is_given(config, "load_model_path"):
        return False
    identity, path = checkpoint.identity, Path(config.load_model_path).expanduser()
    names = (config.load_model_path, identity.settings["load_model_path"])
    is_same_name = len({Path(name.lower().removesuffix(".pth")) for name in names}) == 1
    if path.is_dir():
        path /= BEST_MODEL if (path / BEST_MODEL).exists() else NEP_MODEL
    # After --overwrite, the run's own models have taken the place of one that was in its folder.
    folder, run_folder = path.parent.resolve(), Path(config.save_path).expanduser().resolve()
    is_run_output = folder == run_folder or folder.parent == run_folder / MEMBERS
    is_run_output &= any(map(path.match, (*MODEL_FILES, NEP_MODEL)))
    if not path.is_file() or (is_same_name and is_run_output):
        return not is_same_name
    if model_digest(path) == identity.digests["load_model_path"]:
        return False
    # A later release may have written the same model again, with other bytes.
    now, roles = read_model(path), start.roles()
    pairs = zip(start.named_parameters(), now.named_parameters(), strict=False)
    return start.shape != now.shape or not all(
        torch.equal(own, other) for (name, own), (_, other) in pairs if roles[name].is_matrix
    )


def data_changes(checkpoint: Checkpoint, digests: dict[str, str | None]) -> list[str]:
    return [
        f"the data of --{name} has changed"
        for name, digest in digests.items()
        if digest != checkpoint.identity.digests[name]
    ]


def refusal(changes: list[str], folder: RunFolder) -> InputError:
    return InputError(
        f"The run in {folder.path} cannot be continued: {'; '.join(changes)}. You can:\n"
        f"  - undo the change (the run's settings are in {folder.path / 'config.toml'});\n"
        "  - start a new run in another --save_path, or here with --overwrite;\n"
        f"  - do either from this run's model, by adding --load_model_path {folder.path}."
    )
