"""From settings and files to the point that a job starts from: a new run's or a saved one's."""

import dataclasses
import json
import uuid
from collections.abc import Callable

from mpi_train.config.resolved import Recipe
from mpi_train.config.toml_file import storable_values
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.loading import LoadedData
from mpi_train.data.readers import READER_VERSION
from mpi_train.devices.device import Device
from mpi_train.files import NEP_MODEL
from mpi_train.model.files import model_from
from mpi_train.model.potential import Potential
from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import Checkpoint, RunIdentity, encode, write_checkpoint
from mpi_train.run_folder.folder import LINEAGE, MEMBERS, SCHEDULE, SPLIT, TENSORBOARD, RunFolder
from mpi_train.run_folder.nep_files import prediction_files
from mpi_train.startup import resume, upgrade
from mpi_train.startup.frame_list import as_tensors
from mpi_train.startup.intake import review_data
from mpi_train.startup.labels.review import Review
from mpi_train.startup.recipe.choice import as_one_host, choose_recipe
from mpi_train.startup.recipe.defaults import wants_a_plan
from mpi_train.startup.recipe.host_timing import measure_hosts
from mpi_train.startup.recipe.hosts import holds_here, left_as_given, plan_for_the_job
from mpi_train.startup.recipe.learning_rate import rate_of_a_short_run
from mpi_train.startup.recipe.plan import Measurements, Planned
from mpi_train.startup.recipe.preparation import measure
from mpi_train.startup.references.recording import with_rate
from mpi_train.startup.replanning import under_another_plan
from mpi_train.startup.splits import Splits, digests_of, load_data, loader_for
from mpi_train.startup.starting_model import Calibration
from mpi_train.startup.stored_frames import split_as_before
from mpi_train.step.build import StepOptions


@dataclasses.dataclass(frozen=True)
class RunOpener:
    """Changes nothing in the folder until every input is accepted. All methods are collective."""

    world: World
    device: Device
    config: TrainConfig
    folder: RunFolder
    between_rounds: Callable[[], None]
    options: StepOptions

    def open(self, found: resume.Found) -> tuple[Checkpoint, Splits]:
        """A new run's checkpoint has no state."""
        world, config, folder = self.world, self.config, self.folder
        saved, owns_folder = found.checkpoint, found.owns_folder
        opened = self.saved_run(saved) if saved else None
        if opened is None:
            opened, owns_folder = self._new_run(), False
        origin, splits = opened
        if splits.valid is None and world.is_root:
            logger.warning(
                "No validation data, so the best model follows the training loss. "
                "Set --valid_data_path or --valid_fraction."
            )
        world.on_root(folder.require_in_place)
        unused = _unused_names(config, splits)
        if not owns_folder:
            world.on_root(lambda: folder.make_room(unused, found.overwrites))
        elif saved and origin.frames is not saved.frames:  # first, as split.json goes with it
            world.on_root(lambda: write_checkpoint(folder.path, encode(origin)))
        # A finished run's list stays that of its model, whatever is read today.
        is_kept = owns_folder and origin.has_reached(config.epochs)
        if SPLIT not in unused and not (is_kept and world.from_root((folder.path / SPLIT).exists)):
            world.on_root(lambda: folder.write_split(splits.frame_numbers()))
        if found.mirror is not None:
            found.mirror.begin(origin)
        return origin, splits

    def saved_run(self, saved: Checkpoint) -> tuple[Checkpoint, Splits] | None:
        world, config = self.world, self.config
        start = world.each(lambda: model_from(saved.start, "the checkpoint"))
        changes = world.from_root(lambda: resume.setting_changes(saved, start, config))
        if not changes:
            loader = loader_for(world, config, start.shape, self.between_rounds)
            saved = upgrade.with_frames(saved, start, loader, config, self.folder)
            loaded = load_data(loader, config, Review(**saved.identity.review).unread_sources)
            changes = resume.data_changes(saved, digests_of(loaded))
            if not changes:
                return self._continued(saved, start, loaded)
        if saved.has_stepped:
            raise resume.refusal(changes, self.folder)
        return None  # a run that never took a step has nothing to lose

    def _continued(
        self, saved: Checkpoint, start: Potential, loaded: dict[str, LoadedData]
    ) -> tuple[Checkpoint, Splits]:
        calibration = Calibration(self.world, self.device, self.config, self.between_rounds)
        saved, splits = split_as_before(calibration, loaded, saved, start)
        settings, open_options = saved.identity.settings, splits.review.open_options
        given = {name: json.loads(json.dumps(getattr(self.config, name))) for name in open_options}
        saved.identity.review["open_options"] = [n for n in given if given[n] == settings[n]]
        settings |= given
        resume.report_lowered_epochs(saved, self.config)
        config = resume.settings_in_force(self.config, saved)
        parts = self.world, self.device, config, self.options, start, splits, self.between_rounds
        saved = upgrade.with_recipe(saved, splits, lambda: measure(*parts)[1])
        recipe = saved.identity.recipe
        is_open = recipe.hosts and not saved.has_reached(self.config.epochs)
        if is_open and not holds_here(recipe, self.world, self.device):
            planned = self.plan(config, start, splits.train, recipe)
            saved = under_another_plan(saved, planned, len(splits.train.rows))
        return saved, splits

    def plan(
        self, config: TrainConfig, start: Potential, train: Subset, stored: Recipe | None = None
    ) -> Planned:
        def measure_all() -> Measurements:
            with logger.quietly():  # the run itself says what it finds
                return measure_hosts(self.world, self.device, config, self.options, start, train)

        given = left_as_given(config, self.options.has_device_buffers, stored)
        measuring = measure_all if stored or wants_a_plan(config) else None
        return plan_for_the_job(self.world, self.device, config, train, given, measuring)

    def _new_run(self) -> tuple[Checkpoint, Splits]:
        world, device, config, between = self.world, self.device, self.config, self.between_rounds
        model, splits, digest = review_data(world, device, config, between)
        digests = splits.digests | {"load_model_path": digest}
        planned = self.plan(config, model, splits.train)
        alone = as_one_host(config, splits.train, planned.plan)
        measured, whitening = measure(world, device, alone, self.options, model, splits, between)
        measured = measured._replace(planned=planned)
        recipe, settings = choose_recipe(config, splits.train, measured), storable_values(config)
        rate = rate_of_a_short_run(recipe, alone, splits.train)
        model.record = world.from_root(
            lambda: with_rate(model.record, splits.train, recipe.optimizer, rate)
        )
        start = model.as_checkpoint()
        review = dataclasses.asdict(splits.review) | {"reader_version": READER_VERSION}
        identity = world.broadcast(RunIdentity(uuid.uuid4().hex, settings, digests, review, recipe))
        frames = as_tensors(splits.frame_lists)
        return Checkpoint(identity, start, whitening, frames, None, serial=0), splits


def _unused_names(config: TrainConfig, splits: Splits) -> set[str]:
    """Of a run folder's files, those that this run will not write."""
    is_written = {
        SPLIT: config.valid_fraction or splits.is_drawn or splits.review.also_held_out,
        MEMBERS: config.population_mode,
        LINEAGE: config.population_mode,
        SCHEDULE: config.population_mode == "pbt",
        TENSORBOARD: config.tensorboard,
        NEP_MODEL: config.model == "nep",
    } | dict.fromkeys(prediction_files("valid"), splits.valid is not None)
    return {name for name, written in is_written.items() if not written}
