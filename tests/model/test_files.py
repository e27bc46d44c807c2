import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from mpi_train.errors import InputError
from mpi_train.model.files import read_model
from mpi_train.model.m3gnet.model import M3GNet
from tests.structures import amplified_model, predict, skewed_crystal

LEARNED = "graph_conv.1.gated_mlp_atom.sigma.0.linear.weight"


@pytest.fixture
def checkpoint():
    return amplified_model().as_checkpoint()


def test_reference_energies_survive_in_float64():
    model = amplified_model(dtype=torch.float32)
    model.shift_correction.data.zero_()
    model.reference_energies[8] = -2041.123456789
    again = M3GNet.from_checkpoint(model.as_checkpoint(), "file")
    assert again.reference_energies[8] == -2041.123456789


def test_missing_constants_are_computed_and_extra_keys_named(checkpoint, logged_warnings):
    expected = predict(M3GNet.from_checkpoint(checkpoint, "file"), skewed_crystal())[1]
    state = {key: value for key, value in checkpoint["model"].items() if "bf." not in key}
    model = M3GNet.from_checkpoint(checkpoint | {"model": state | {"spare": torch.ones(1)}}, "file")
    assert "does not use: spare" in logged_warnings[0]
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
        ("model_args", "num_blocks", 1, r"holds graph_conv\.1\..*num_blocks = 1"),
        ("model", "final.g.3.linear.weight", torch.ones(1, 16), "has no place"),
        ("model_args", "cutoff", 1e300, "no M3GNet has"),
        ("model_args", "max_l", 5, "no M3GNet has"),
        ("model_args", "cutoff", "five", "no M3GNet has"),
    ],
)
def test_what_stock_would_load_wrongly_is_refused(checkpoint, part, key, value, expected):
    checkpoint[part][key] = value
    with pytest.raises(InputError, match=expected):
        M3GNet.from_checkpoint(checkpoint, "file")


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
        lambda content, path: path.write_bytes(pickle.dumps(content)),
    ],
    ids=["zip", "legacy", "pickle"],
)
def test_a_file_that_would_run_code_is_refused(tmp_path, monkeypatch, save):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # as MACE sets it on import
    save({"model": Payload()}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="could run code"):
        read_model(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_a_torchscript_file_is_not_loaded(tmp_path, monkeypatch):
    torch.jit.script(torch.nn.Linear(1, 1)).save(tmp_path / "model.pth")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("it holds code"))
    with pytest.raises(InputError, match="Cannot read"):
        read_model(tmp_path / "model.pth")


@pytest.mark.parametrize("length", [0, 100, 9000, -10])
def test_a_file_that_is_cut_off_is_called_so(tmp_path, checkpoint, length):
    torch.save(checkpoint, path := tmp_path / "model.pth")
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(InputError, match="cut off"):
        read_model(path)
