"""Train MatterSim's M3GNet interatomic potential on several machines with MPI."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

from mpi_train.api import TrainResult, train
from mpi_train.config.train import TrainConfig
from mpi_train.devices.environment import import_torch_for_a_caller
from mpi_train.errors import InputError, RunError, StoppedEarly

if TYPE_CHECKING:
    from mpi_train.calculator import Calculator

__all__ = [
    "Calculator",
    "InputError",
    "RunError",
    "StoppedEarly",
    "TrainConfig",
    "TrainResult",
    "train",
]


def __getattr__(name: str) -> Any:
    """Calculator brings torch with it, which takes seconds, so it is imported on first use."""
    if name != "Calculator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_torch_for_a_caller()
    return importlib.import_module("mpi_train.calculator").Calculator
