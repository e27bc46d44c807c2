"""Reading a model's file, and telling one such file from another."""

import hashlib
from pathlib import Path

from mpi_train.errors import InputError
from mpi_train.files import load_torch_file
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.stock_checkpoint import ADVICE
from mpi_train.model.potential import Potential


def read_model(path: Path, kind: type[Potential] = M3GNet) -> Potential:
    """On the CPU in float64, so that nothing is lost before the run's dtype is applied."""
    try:
        checkpoint = load_torch_file(path, str(path))
    except InputError as error:
        raise InputError(f"{error} {ADVICE}") from None
    return kind.from_checkpoint(checkpoint, str(path))


def model_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
