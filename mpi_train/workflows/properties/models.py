"""The models to compare: those that were named, and then those that they started from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mpi_train.config.learn import LearnConfig
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.errors import InputError, RunError
from mpi_train.files import BEST_MODEL, LEARN_IDENTITY, LEARN_TRAINING, MEMBERS
from mpi_train.inference.committee import find_models, model_digests
from mpi_train.model.files import model_digest, read_model
from mpi_train.model.pretrained import RELEASE_SHA256, RELEASES, find_model
from mpi_train.run_folder.folder import CONFIG

RELEASE_BY_DIGEST = {
    digest: file.removesuffix(".pth") for digest, file in zip(RELEASE_SHA256, RELEASES, strict=True)
}


@dataclass
class Model:
    name: str
    paths: list[Path]  # on rank 0's host; several for a committee
    digests: list[str]  # of those files
    is_start: bool = False  # it was not named, and is shown since a named one started from it
    start: int | None = None  # the index of the model that it started from
    notes: list[str] = field(default_factory=list)


def models_to_compare(names: Sequence[str], with_starts: bool = True) -> list[Model]:
    """Finds their files, on the host that has them."""
    found = {name: find_models([name]) for name in names}
    models = [Model(name, paths, model_digests(paths)) for name, paths in found.items()]
    for model in list(models) if with_starts else ():
        _add_start(model, models)
    return models


def labels_of(models: Sequence[Model]) -> list[str]:
    """Names that are short enough for a column's heading or a legend, and all different."""
    paths = [Path(model.name) for model in models]
    short = [(path.parent if path.name == BEST_MODEL else path).name for path in paths]
    return [
        (label if label and short.count(label) == 1 else model.name)
        + (" (start)" if model.is_start else "")
        for label, model in zip(short, models, strict=True)
    ]


def _add_start(model: Model, models: list[Model]) -> None:
    """The latest round's start. If that file is gone, an earlier round's."""
    tuned = model.paths[0]
    is_learned = tuned.with_name(LEARN_IDENTITY).exists()
    for name, digest in reversed(read_model(tuned).record.started_from):
        if is_learned and Path(name).parent.name == LEARN_TRAINING:
            continue  # the start of the whole loop is what its user wants to compare with
        digests = [other.digests for other in models]
        if [digest] in digests:
            model.start = digests.index([digest])
            return
        if path := _find_start(tuned, name, digest):
            model.start = len(models)
            shown = RELEASE_BY_DIGEST.get(digest, str(path))
            models.append(Model(shown, [path], [digest], is_start=True))
            return
        model.notes.append(
            f"It started from {name}, which was not found as it was then. To compare with that "
            "model, add it to --load_model_path."
        )


def _find_start(tuned: Path, name: str, digest: str) -> Path | None:
    for place in _places_of_start(tuned, name, digest):
        try:
            if model_digest(path := find_model(place)) == digest:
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
