"""The one review of a new run's data against its starting model, for every command that trains."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from mpi_train.config.accept import Doubts
from mpi_train.config.given import with_fallbacks
from mpi_train.config.nep_input import with_nep_input
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.inference.distributed import broadcast_model
from mpi_train.liveness import excused_wait
from mpi_train.model.files import blank_model, kind_of_model, model_digest, read_model
from mpi_train.model.potential import Potential
from mpi_train.model.pretrained import release_named
from mpi_train.parallel.world import World
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.moved_models import find_starting_model
from mpi_train.startup.references.recording import with_start
from mpi_train.startup.splits import Splits, load_splits, loader_for
from mpi_train.startup.starting_model import Calibration, require_matching_options

FEWEST_NEIGHBOURS = 0.5  # per atom, under a --cutoff that the user has given


class Intake(NamedTuple):
    model: Potential  # the start, fitted to the data's reference energies
    splits: Splits  # reviewed
    model_digest: str | None  # of the starting model's file, on rank 0


def review_data(
    world: World,
    device: Device,
    config: TrainConfig,
    between_rounds: Callable[[], None] = lambda: None,
    needs_labels: bool = True,
) -> Intake:
    """Refuses what a new run would refuse, and writes nothing but the data's cache. Collective.

    Without `needs_labels`, frames that have none are passed over.
    """
    model, digest = starting_point(world, config)
    loader = loader_for(world, config, model.shape, between_rounds)
    graphs = dataclasses.replace(loader.graphs, needs_labels=needs_labels)
    splits = load_splits(dataclasses.replace(loader, graphs=graphs), config)
    world.on_root(lambda: _require_neighbours(splits.train, model.shape.cutoff, config))
    calibration = Calibration(world, device, config, between_rounds)
    doubts = Doubts(config.accept, splits.review.accepted, splits.review.warnings)
    model = calibration.suited(model, splits.train)
    if config.load_model_path is None:
        model = calibration.new_model(model, splits.train)
    return Intake(*calibration.starting_model(splits, model, doubts), digest)


def starting_point(world: World, config: TrainConfig) -> tuple[Potential, str | None]:
    """The model to load, or else a blank one, and on rank 0 its file's digest. Collective."""
    if (name := config.load_model_path) is None:
        return world.each(lambda: blank_model(config)), None
    model, digest = world.on_root(lambda: _load_model(name, config)) or (None, None)
    return broadcast_model(world, lambda: model), digest


def with_kind_of_model(config: TrainConfig) -> TrainConfig:
    """With --model nep if its start or its stored run is a NEP, and then with nep.in. On rank 0."""
    name, kind = config.load_model_path, None
    if name and not (config.model or release_named(name)):
        with contextlib.suppress(InputError):  # `starting_point` will say why
            kind = kind_of_model(read_model(_path_of(name, config)))
    if not (kind or config.model or config.overwrite):
        stored = RunFolder.named(config.save_path).read_summary()
        kind = stored.get("steps") and stored.get("model")
    return with_nep_input(with_fallbacks(config, {"model": kind}) if kind == "nep" else config)


def _path_of(name: str, config: TrainConfig) -> Path:
    with excused_wait():
        return find_starting_model(name, RunFolder(Path(config.save_path).expanduser()))


def _load_model(name: str, config: TrainConfig) -> tuple[Potential, str]:
    path = _path_of(name, config)
    model, digest = read_model(path), model_digest(path)
    require_matching_options(config, model)
    # The file's name alone does not tell one run's best model from another's.
    name = str(Path(path.parent.name, path.name)) if model.record.compositions else path.name
    model.record = with_start(model.record, name, digest)
    return model, digest


def _require_neighbours(train: Subset, cutoff: float, config: TrainConfig) -> None:
    data, rows = train
    neighbours = data.edge_count[rows].sum() / data.atom_count[rows].sum()
    if neighbours == 0 or (config.cutoff is not None and neighbours < FEWEST_NEIGHBOURS):
        raise InputError(
            f"Within the cutoff of {cutoff:g} Å, the training atoms have {neighbours:.2g} "
            "neighbours on average, so no forces can be learned. Raise --cutoff (the usual one is "
            "5 Å), and check that the positions are in Å."
        )
