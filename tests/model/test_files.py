import functools
import http.server
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from loguru import logger

from mpi_train.errors import InputError, RunError
from mpi_train.model import pretrained
from mpi_train.model.stock_files import checkpoint_from_model, model_from_checkpoint, read_model
from tests.structures import amplified_model, predict, skewed_crystal

LEARNED = "graph_conv.1.gated_mlp_atom.sigma.0.linear.weight"
RELEASE = "mattersim-v1.0.0-1M.pth"


@pytest.fixture
def checkpoint():
    return checkpoint_from_model(amplified_model())


def test_reference_energies_survive_in_float64():
    model = amplified_model(dtype=torch.float32)
    model.shift_correction.data.zero_()
    model.reference_energies[8] = -2041.123456789
    again = model_from_checkpoint(checkpoint_from_model(model), "file")
    assert again.reference_energies[8] == -2041.123456789


def test_missing_constants_are_computed_and_extra_keys_named(checkpoint):
    expected = predict(model_from_checkpoint(checkpoint, "file"), skewed_crystal())[1]
    state = {key: value for key, value in checkpoint["model"].items() if "bf." not in key}
    said = []
    sink = logger.add(said.append)
    model = model_from_checkpoint(checkpoint | {"model": state | {"spare": torch.ones(1)}}, "file")
    logger.remove(sink)
    assert "does not use: spare" in said[0]
    np.testing.assert_array_equal(predict(model, skewed_crystal())[1], expected)


@pytest.mark.parametrize(
    ("part", "key", "value", "expected"),
    [
        ("model", LEARNED, None, "is missing"),
        ("model", "normalizer.shift", None, "is missing"),
        (
            "model",
            LEARNED,
            torch.ones(16, 16),
            r"shape \(16, 16\), but model_args imply \(16, 48\)",
        ),
        ("model", LEARNED, torch.full((16, 48), torch.nan), "NaN"),
        ("model_args", "units", 10**9, "model_args imply"),
        ("model_args", "num_blocks", 10**9, "is missing"),
        ("model_args", "max_l", 5, "no M3GNet has"),
        ("model_args", "cutoff", "five", "no M3GNet has"),
    ],
)
def test_what_stock_would_load_wrongly_is_refused(checkpoint, part, key, value, expected):
    checkpoint[part][key] = value
    with pytest.raises(InputError, match=expected):
        model_from_checkpoint(checkpoint, "file")


def test_a_file_that_would_run_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"model": Payload()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="could run code"):
        read_model(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A release on loopback, with git's own checksum of it, and an empty home."""
    served = tmp_path / RELEASE
    served.write_bytes(b"weights" * 1000)
    blob_id = subprocess.check_output(["git", "hash-object", served], text=True).strip()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setitem(pretrained.RELEASES, RELEASE, blob_id)
        monkeypatch.setattr(
            pretrained, "DOWNLOAD_FOLDER", f"http://127.0.0.1:{running.server_port}"
        )
        yield served
        running.shutdown()


def test_a_release_is_downloaded_once_into_stocks_cache(server, tmp_path):
    path = pretrained.find_model("mattersim-v1.0.0-1m")
    assert path == tmp_path / "home/.local/mattersim/pretrained_models" / RELEASE
    assert path.read_bytes() == server.read_bytes()
    server.unlink()
    assert pretrained.find_model("MatterSim-v1.0.0-1M.pth") == path
    path.write_bytes(b"cut off")
    with pytest.raises(InputError, match="checksum differs"):
        pretrained.find_model("mattersim-v1.0.0-1m")


def test_a_download_with_the_wrong_checksum_is_not_kept(server, tmp_path):
    server.write_bytes(b"<html>Please log in</html>")
    with pytest.raises(RunError, match="wrong checksum"):
        pretrained.find_model("mattersim-v1.0.0-1m")
    assert not list(tmp_path.glob("home/**/*.pth"))


def test_without_the_file_the_user_learns_where_to_get_and_put_it(server):
    with pytest.raises(
        InputError, match=r"http://.*5M\.pth.*put it at .*pretrained_models/.*5M\.pth"
    ):
        pretrained.find_model("mattersim-v1.0.0-5m")
