"""The options of the commands that only fetch or write files."""

from dataclasses import dataclass

from mpi_train.config.option import option
from mpi_train.config.train import DEFAULT_MODEL


@dataclass(frozen=True, kw_only=True)
class ExampleConfig:
    """Example"""

    folder: str = option(
        "demo", "Where to write it. The word --folder may be left out.", path="output_folder"
    )


@dataclass(frozen=True, kw_only=True)
class TemplatesConfig:
    """Templates"""

    folder: str = option(
        ".",
        "Where to write them. The word --folder may be left out. Default: here.",
        path="output_folder",
    )


@dataclass(frozen=True, kw_only=True)
class DownloadConfig:
    """Download"""

    names: tuple[str, ...] = option(
        (DEFAULT_MODEL,),
        "mattersim-v1.0.0-1m, mattersim-v1.0.0-5m or both; 1m and 5m for short. The word --names "
        "may be left out.",
    )
