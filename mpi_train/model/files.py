"""The kinds of potential, reading a model's file, and telling one such file from another."""

import hashlib
import re
from pathlib import Path
from typing import Any

from mpi_train.config.train import TrainConfig
from mpi_train.errors import InputError
from mpi_train.files import decoded, load_torch_file
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.stock_checkpoint import ADVICE
from mpi_train.model.nep.model import Nep
from mpi_train.model.potential import Potential

KINDS: dict[str, type[Potential]] = {"m3gnet": M3GNet, "nep": Nep}  # by --model


def blank_model(config: TrainConfig) -> Potential:
    return KINDS[config.model or "m3gnet"].blank(config)


def model_from(checkpoint: Any, name: str) -> Potential:
    is_nep = isinstance(checkpoint, dict) and checkpoint.get("model_name") == "nep"
    return KINDS["nep" if is_nep else "m3gnet"].from_checkpoint(checkpoint, name)


def kind_of_model(model: Potential) -> str:
    """As --model has it."""
    return "nep" if isinstance(model, Nep) else "m3gnet"


def read_model(path: Path) -> Potential:
    """On the CPU in float64, so that nothing is lost before the run's dtype is applied."""
    try:
        if text := _nep_text(path):
            return Nep.from_text(text, str(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        checkpoint = load_torch_file(path, str(path))
    except InputError as error:
        raise InputError(f"{error} {ADVICE}") from None
    return model_from(checkpoint, str(path))


def nep_txt_of(model: Potential) -> bytes | None:
    """None for another kind."""
    return model.as_text() if isinstance(model, Nep) else None


def model_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _nep_text(path: Path) -> str:
    """Empty unless the file begins as a nep.txt does, whatever its name."""
    with path.open("rb") as stream:
        if not re.match(r"\s*nep[\d_]", "".join(decoded([start := stream.read(64)]))):
            return ""
        return "".join(decoded([start + stream.read()]))
