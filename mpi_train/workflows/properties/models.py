"""The models to compare: those that were named, and then those that they started from."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mpi_train.calculator import Calculator
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.learn import LearnConfig
from mpi_train.config.predict import PredictOptions
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.config.values import fields_of
from mpi_train.devices.accelerators import Accelerator
from mpi_train.devices.device import Device
from mpi_train.errors import InputError, RunError
from mpi_train.files import BEST_MODEL, LEARN_IDENTITY, LEARN_TRAINING, MEMBERS, torch_bytes
from mpi_train.inference.committee import find_models
from mpi_train.model.files import read_model
from mpi_train.model.pretrained import RELEASE_SHA256, RELEASES, find_model
from mpi_train.model.record import TrainingRecord
from mpi_train.run_folder.folder import CONFIG

RELEASE_BY_DIGEST = {
    digest: file.removesuffix(".pth") for digest, file in zip(RELEASE_SHA256, RELEASES, strict=True)
}


class Member(NamedTuple):
    path: Path  # on rank 0's host
    sha256: str  # of that file
    checkpoint: bytes  # for the other ranks, which need not have the file
    record: TrainingRecord
    max_z: int


@dataclass
class Model:
    name: str
    members: list[Member]  # several for a committee
    is_start: bool = False  # it was not named, and is shown since a named one started from it
    start: int | None = None  # the index of the model that it started from
    notes: list[str] = field(default_factory=list)


def load_models(names: Sequence[str], with_starts: bool = True) -> list[Model]:
    models = [Model(name, list(map(_member, find_models([name])))) for name in dict.fromkeys(names)]
    for model in list(models) if with_starts else ():
        _add_start(model, models)
    return models


def labels_of(models: Sequence[Model]) -> list[str]:
    """Short enough for a column's heading or a legend, and all different."""
    paths = [Path(model.name) for model in models]
    short = [(path.parent if path.name == BEST_MODEL else path).name for path in paths]
    return [
        (label if label and short.count(label) == 1 else model.name)
        + (" (start)" if model.is_start else "")
        for label, model in zip(short, models, strict=True)
    ]


def device_name(device: Device) -> str:
    """By which a Calculator takes the card of this rank."""
    if isinstance(device, Accelerator) and device.kind != "hpu":  # a process has only one Gaudi
        return f"{device.kind}:{device.card}"
    return device.kind


def calculator_with(path: Path, device: str, options: PredictOptions) -> Calculator:
    names = fields_of(HardwareOptions).keys() - {"device"}
    hardware = {name: getattr(options, name) for name in names}
    return Calculator(path, device, accept=options.accept, **hardware)


def _member(path: Path) -> Member:
    model = read_model(path)
    checkpoint = torch_bytes(model.as_checkpoint())
    return Member(path, _digest(path), checkpoint, model.record, model.shape.max_z)


def _add_start(model: Model, models: list[Model]) -> None:
    """The latest round's start. If that file is gone, an earlier round's."""
    member = model.members[0]
    is_learned = member.path.with_name(LEARN_IDENTITY).exists()
    for name, digest in reversed(member.record.started_from):
        if is_learned and Path(name).parent.name == LEARN_TRAINING:
            continue  # the start of the whole loop is what its user wants to compare with
        digests = [[own.sha256 for own in other.members] for other in models]
        if [digest] in digests:
            model.start = digests.index([digest])
            return
        if path := _find_start(member.path, name, digest):
            model.start = len(models)
            shown = RELEASE_BY_DIGEST.get(digest, str(path))
            models.append(Model(shown, [_member(path)], is_start=True))
            return
        model.notes.append(
            f"It started from {name}, which was not found as it was then. To compare with that "
            "model, add it to --load_model_path."
        )


def _find_start(tuned: Path, name: str, digest: str) -> Path | None:
    for place in _places_of_start(tuned, name, digest):
        try:
            if _digest(path := find_model(place)) == digest:
                return path
        except (RunError, OSError):
            continue
    return None


def _places_of_start(tuned: Path, name: str, digest: str) -> Iterator[str]:
    if digest in RELEASE_BY_DIGEST:
        yield RELEASE_BY_DIGEST[digest]
    folder = tuned.absolute().parent
    run = folder.parents[1] if folder.parent.name == MEMBERS else folder
    settings = LearnConfig if (run / LEARN_IDENTITY).exists() else TrainConfig
    try:
        given = [values_from_toml(settings, run / CONFIG)["load_model_path"]]
    except (InputError, KeyError):  # the model has been copied out of its run folder
        given = []
    for place in (*given, name):
        yield from (place, str(run.parent / place))


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
