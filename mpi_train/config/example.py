"""The options of `example` and `templates`."""

from dataclasses import dataclass

from mpi_train.config.option import option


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
