"""Finding MatterSim's released models, in the cache that MatterSim itself uses."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from loguru import logger

from mpi_train.errors import InputError, RunError
from mpi_train.files import BEST_MODEL, explaining_write_errors, write_whole

DOWNLOAD_FOLDER = "https://raw.githubusercontent.com/microsoft/mattersim/v1.2.3/pretrained_models"
DOWNLOAD_TIMEOUT_SECONDS = 30
MAX_DOWNLOAD_BYTES = 1 << 30
# File name: git blob id.
RELEASES = {
    "mattersim-v1.0.0-1M.pth": "812737ca1933fb8860195a5376986fb82f697212",
    "mattersim-v1.0.0-5M.pth": "7641430c8b1a4877eaed73c11920c6ad7f3846d6",
}


def find_model(name_or_path: str) -> Path:
    """The file that `--load_model_path` means, downloaded first if it is a release."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    for release in RELEASES:
        if name_or_path.lower().removesuffix(".pth") == release.lower().removesuffix(".pth"):
            return _cached_release(release)
    if (path / BEST_MODEL).is_file():
        return path / BEST_MODEL
    raise InputError(
        f"--load_model_path: there is no file {path} on rank 0's host. Give a checkpoint, "
        "a run folder, mattersim-v1.0.0-1m or mattersim-v1.0.0-5m."
    )


def _cached_release(release: str) -> Path:
    path = Path.home() / ".local" / "mattersim" / "pretrained_models" / release
    url = f"{DOWNLOAD_FOLDER}/{release}"
    if path.is_file():
        if _blob_id(path.read_bytes()) != RELEASES[release]:
            raise InputError(
                f"{path} is not the released file: its checksum differs. Delete it to have it "
                "downloaded again, or give that path to --load_model_path to use it as it is."
            )
        return path

    logger.info(f"Downloading {url}")
    by_hand = (
        f"Download it on any machine and put it at {path} on rank 0's host, "
        "or train new weights with --from_scratch."
    )
    try:
        with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            content = response.read(MAX_DOWNLOAD_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Cannot download {url} ({error}). {by_hand}") from None
    if _blob_id(content) != RELEASES[release]:
        raise RunError(f"The download of {url} has the wrong checksum and was not kept. {by_hand}")
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
    return path


def _blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
