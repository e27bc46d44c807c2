"""The options of `example`."""

from dataclasses import dataclass

from mpi_train.config.option import option


@dataclass(frozen=True, kw_only=True)
class ExampleConfig:
    """Example"""

    folder: str = option("demo", "Where to write it. The word --folder may be left out.")
