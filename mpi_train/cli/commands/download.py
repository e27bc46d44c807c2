"""The `download` command: fills MatterSim's cache, for hosts that are offline later."""

from mpi_train.config.file_commands import DownloadConfig
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.model.pretrained import cached_release, release_named


def run(config: DownloadConfig) -> None:
    releases = [_release(name) for name in config.names]  # all are checked before any download
    for release in releases:
        logger.info(f"Verified: {cached_release(release)}")


def _release(name: str) -> str:
    release = release_named(name) or release_named(f"mattersim-v1.0.0-{name}")
    if release is None:
        raise InputError(
            f"There is no released model {name!r}. Give mattersim-v1.0.0-1m or mattersim-v1.0.0-5m."
        )
    return release
