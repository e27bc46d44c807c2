"""Finding MatterSim's released models, in the cache that MatterSim itself uses."""

import contextlib
import hashlib
import os
import socket
import tempfile
from pathlib import Path

from mpi_train.config.option import setting
from mpi_train.console import logger
from mpi_train.errors import InputError, RunError
from mpi_train.files import BEST_MODEL, NEP_MODEL, explaining_write_errors, write_whole
from mpi_train.model import release_sources
from mpi_train.model.release_sources import SourceFailed
from mpi_train.paths import readable_path

# File name: git blob id.
RELEASES = {
    "mattersim-v1.0.0-1M.pth": "812737ca1933fb8860195a5376986fb82f697212",
    "mattersim-v1.0.0-5M.pth": "7641430c8b1a4877eaed73c11920c6ad7f3846d6",
}
# The same files, as a model's record names its start.
RELEASE_SHA256 = (
    "28b0b0b0f13efefee06b47ea4c9105a26bd3e2c8396da193430da96b3b49a8be",
    "e3df9fa708725e3d453140646c7d1838324b347a3d1214cf1440522146f872b5",
)


def find_model(name_or_path: str) -> Path:
    """The file that `--load_model_path` means, downloaded first if it is a release."""
    path = readable_path(name_or_path, "a model")
    if path.is_file():
        return path
    if release := release_named(name_or_path):
        return cached_release(release)
    for name in (BEST_MODEL, NEP_MODEL):  # GPUMD's folders have the second alone
        if readable_path(str(path / name), "a model").is_file():
            return path / name
    raise InputError(
        f"The model is missing: there is no file {path} on {socket.gethostname()}. Give a "
        "checkpoint, a nep.txt, a run folder, mattersim-v1.0.0-1m or mattersim-v1.0.0-5m."
    )


def release_named(name: str) -> str | None:
    """The file name of the release that a user means, if any."""
    by_name = {release.lower(): release for release in RELEASES}
    return by_name.get(name.lower().removesuffix(".pth") + ".pth")


def cached_release(release: str) -> Path:
    """The release's verified file, downloaded first if no cache has it."""
    if path := _find_cached(release):
        return path
    contents = _download(release)
    path = _store(release, contents.pop(release))
    for other, content in contents.items():
        if not (path.parent / other).exists():
            with contextlib.suppress(RunError):  # nobody has asked for it yet
                write_whole(path.parent / other, content)
    return path


def _cache_folders() -> list[Path]:
    """MatterSim's own, then one for a home that is read-only or missing, as in a container."""
    folders = []
    with contextlib.suppress(RuntimeError):
        folders.append(Path.home() / ".local" / "mattersim" / "pretrained_models")
    return [*folders, Path(tempfile.gettempdir()) / f"mpi_train-models-{os.getuid()}"]


def _find_cached(release: str) -> Path | None:
    paths = [folder / release for folder in _cache_folders()]
    return next((path for path in paths if _holds_release(path)), None)


def _holds_release(path: Path) -> bool:
    try:
        return _is_release(path.name, path.read_bytes())
    except OSError:
        return False


def _is_release(release: str, content: bytes) -> bool:
    blob = b"blob %d\0" % len(content) + content
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == RELEASES.get(release)


def _download(release: str) -> dict[str, bytes]:
    """Verified contents by file name: of this release, and of any that came with it."""
    failures = []
    for source in release_sources.sources_of(release):
        logger.info(f"Downloading {release} from {source.name}")
        try:
            contents = source.fetch()
            if not _is_release(release, contents.get(release, b"")):
                raise SourceFailed("what arrived has the wrong checksum, and was not kept")
            return {name: data for name, data in contents.items() if _is_release(name, data)}
        except SourceFailed as failure:
            failures.append(f"  {source.name}: {failure}.")
    raise InputError(_failure_message(release, failures))


def _failure_message(release: str, failures: list[str]) -> str:
    path = _cache_folders()[0] / release
    lines = [f"Cannot download {release} from either source:", *failures]
    if os.path.lexists(path):
        lines.append(f"{path} exists, but it cannot be read or its checksum differs.")
    lines.append(
        f"Run `python -m mpi_train download {release.removesuffix('.pth').lower()}` on a connected "
        f"machine, or get the file from either source by hand, and put it at {path} on "
        f"{socket.gethostname()}. Training with {setting('from_scratch', True)} needs no download."
    )
    return "\n".join(lines)


def _store(release: str, content: bytes) -> Path:
    *usual, spare = _cache_folders()
    for folder in usual:
        try:
            return _write(folder / release, content)
        except RunError:
            logger.warning(f"Cannot write to {folder}, so {release} is kept in {spare} instead.")
    return _write(spare / release, content)


def _write(path: Path, content: bytes) -> Path:
    if _holds_release(path):  # another job was quicker
        return path
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        is_taken = path.exists()
    # Most likely a download that was cut off, but it could be the user's own model.
    aside = path.with_suffix(".pth.old") if is_taken else None
    write_whole(path, content, keep_old_as=aside)
    if aside:
        logger.warning(f"{path} had the wrong checksum and was replaced. The old file is {aside}.")
    return path
