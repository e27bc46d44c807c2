"""Finding a starting model that --overwrite has moved aside."""

from pathlib import Path

from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL
from mpi_train.inference.committee import committee_size, find_models
from mpi_train.model.files import model_digest
from mpi_train.model.pretrained import find_model
from mpi_train.run_folder.folder import RunFolder


def find_starting_model(name: str, folder: RunFolder) -> Path:
    """A run that overwrote its own start, and failed before it had a model, can be repeated."""
    try:
        return find_model(name)
    except InputError as error:
        path = Path(name).expanduser().resolve()
        if moved := _moved_model(path, folder):
            logger.info(f"{name} was moved aside, so the run starts from {moved}")
            return moved
        owner = RunFolder(path if path.is_dir() else path.parent)
        if moved := _moved_model(path, owner):
            raise InputError(f"{error} An earlier model was moved aside to {moved}.") from None
        raise


def find_starting_members(name: str | None, digest: str | None) -> list[Path]:
    """Those of the committee whose best model has this digest, if `name` is or was its folder."""
    folder = Path(name or "").expanduser()
    for place in (folder, *RunFolder(folder).earlier_runs()[::-1]) if folder.is_dir() else ():
        if committee_size(place) and model_digest(place / BEST_MODEL) == digest:
            return find_models([str(place)])
    return []


def _moved_model(path: Path, folder: RunFolder) -> Path | None:
    own = folder.path.resolve()
    if not path.is_relative_to(own):
        return None
    moved = (aside / path.relative_to(own) for aside in reversed(folder.earlier_runs()))
    models = (model for path in moved for model in (path, path / BEST_MODEL))
    return next(filter(Path.is_file, models), None)
