"""From settings and files to the point that a job starts from: a new run's or a saved one's."""

import dataclasses
import json
import uuid
from collections.abc import Callable
from typing import Any

from mpi_train.calibration.recording import with_rate
from mpi_train.config.accept import Doubts
from mpi_train.config.toml_file import storable_values
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.model.shape import ModelShape
from mpi_train.model.stock_files import checkpoint_from_model, record_from
from mpi_train.parallel.world import World
from mpi_train.run.checkpoint_layout import Checkpoint, RunIdentity
from mpi_train.run.folder import LINEAGE, MEMBERS, SCHEDULE, SPLIT, TENSORBOARD, RunFolder
from mpi_train.run.nep_files import prediction_files
from mpi_train.startup import resume
from mpi_train.startup.intake import review_data
from mpi_train.startup.preparation import Prepared, prepare_fine_tuning
from mpi_train.startup.recipe import unset_options, with_recipe
from mpi_train.startup.review import Review
from mpi_train.startup.splits import Splits, load_splits, loader_for, require_seen_in_held_out
from mpi_train.startup.stored_settings import BY_RECIPE, ODDS


@dataclasses.dataclass(frozen=True)
class RunOpener:
    """All methods are collective. Nothing in the folder changes until every input is accepted."""

    world: World
    device: Device
    config: TrainConfig
    folder: RunFolder
    between_rounds: Callable[[], None]
    # Gives a new run's settings those of --slow_link, from its start and its training frames.
    fit_to_the_link: Callable[[TrainConfig, dict[str, Any], Subset], TrainConfig]

    def open(self, found: resume.Found) -> tuple[Checkpoint, Splits]:
        """A new run's checkpoint has no state."""
        world, config, folder = self.world, self.config, self.folder
        saved, owns_folder = found.checkpoint, found.owns_folder
        opened = self._saved_run(saved) if saved else None
        if opened is None:
            opened, owns_folder = self._new_run(), False
        origin, splits = opened
        world.on_root(folder.require_in_place)
        unused = _unused_names(config, splits)
        if not owns_folder:
            world.on_root(lambda: folder.make_room(unused, found.overwrites))
        if SPLIT not in unused:
            world.on_root(lambda: folder.write_split(splits.frame_numbers()))
        if found.mirror is not None:
            found.mirror.begin(origin)
        return origin, splits

    def _saved_run(self, saved: Checkpoint) -> tuple[Checkpoint, Splits] | None:
        changes = self.world.from_root(lambda: resume.setting_changes(saved, self.config))
        if not changes:
            stored = Review(**saved.identity.review)
            shape = ModelShape(**saved.start["model_args"])
            loader = loader_for(self.world, self.config, shape, self.between_rounds)
            splits = load_splits(loader, self.config, stored)
            changes = resume.data_changes(saved, splits.digests)
            if not changes:
                splits = self._reviewed_as_before(splits, saved)
                for name in resume.open_reading_options(saved):
                    saved.identity.settings[name] = json.loads(
                        json.dumps(getattr(self.config, name))
                    )
                resume.report_lowered_epochs(saved, self.config)
                return self._with_whitening(saved, splits), splits
        if saved.has_stepped:
            raise resume.refusal(changes, self.folder)
        return None  # a run that never took a step has nothing to lose

    def _with_whitening(self, saved: Checkpoint, splits: Splits) -> Checkpoint:
        """A checkpoint that is upgraded from format 1 has none for its replay data."""
        if saved.whitening or splits.replay is None:
            return saved
        config = resume.settings_in_force(self.config, saved)
        whitening, _ = self._prepare(config, saved.start, splits)
        return saved._replace(whitening=whitening)

    def _prepare(self, config: TrainConfig, start: dict[str, Any], splits: Splits) -> Prepared:
        world, device = self.world, self.device
        return prepare_fine_tuning(world, device, config, start, splits, self.between_rounds)

    def _reviewed_as_before(self, splits: Splits, saved: Checkpoint) -> Splits:
        def review() -> Review:
            stored, accepted = splits.review, splits.review.accepted
            doubts = Doubts((*self.config.accept, *accepted), accepted, stored.warnings)
            for warning in saved.identity.review.get("warnings", ()):
                doubts.warn(warning)
            # The test data may have changed since.
            require_seen_in_held_out(splits, record_from(saved.start, "the checkpoint"), doubts)
            return dataclasses.replace(stored, accepted=doubts.accepted, warnings=doubts.warnings)

        return splits.reviewed(self.world.from_root(review))

    def _new_run(self) -> tuple[Checkpoint, Splits]:
        world, config = self.world, self.config
        model, splits, digest = review_data(world, self.device, config, self.between_rounds)
        digests = splits.digests | {"load_model_path": digest}
        start = checkpoint_from_model(model)
        if config.slow_link and world.host_count > 1:
            config = self.fit_to_the_link(config, start, splits.train)
        whitening, trial = self._prepare(config, start, splits)  # which follow from --sync_every
        settings = storable_values(with_recipe(config, splits.train, trial))
        settings[BY_RECIPE] = unset_options(config)
        if trial is not None:
            settings[ODDS] = trial.odds
        model.record = world.from_root(
            lambda: with_rate(model.record, splits.train, settings["optimizer"], settings["lr"])
        )
        start = checkpoint_from_model(model)
        review = dataclasses.asdict(splits.review)
        identity = world.broadcast(RunIdentity(uuid.uuid4().hex, settings, digests, review))
        return Checkpoint(identity, start, whitening, state=None, serial=0), splits


def _unused_names(config: TrainConfig, splits: Splits) -> set[str]:
    """Of a run folder's files, those that this run will not write."""
    is_written = {
        SPLIT: config.valid_fraction or splits.review.also_held_out,
        MEMBERS: config.population_mode,
        LINEAGE: config.population_mode,
        SCHEDULE: config.population_mode == "pbt",
        TENSORBOARD: config.tensorboard,
    } | dict.fromkeys(prediction_files("valid"), splits.valid is not None)
    return {name for name, written in is_written.items() if not written}
