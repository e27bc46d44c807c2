"""The options of `download`."""

from dataclasses import dataclass

from mpi_train.config.option import option
from mpi_train.config.train import DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    """Download"""

    names: tuple[str, ...] = option(
        (DEFAULT_MODEL,),
        "mattersim-v1.0.0-1m, mattersim-v1.0.0-5m or both; 1m and 5m for short. The word --names "
        "may be left out.",
    )
