import shutil

import pytest


@pytest.fixture(scope="session")
def model(stock, tmp_path_factory):
    """Written by MatterSim. Three blocks make two exchanges, and the cutoff is not the usual."""
    path = tmp_path_factory.mktemp("lammps_model") / "model.pth"
    stock.write_amplified_checkpoint(path, units=16, num_blocks=3, cutoff=5.2)
    return path


@pytest.fixture(scope="session")
def oracle(stock, model):
    return stock.MatterSimCalculator.from_checkpoint(str(model), device="cpu")


@pytest.fixture
def folder(model, tmp_path):
    shutil.copy(model, tmp_path)
    return tmp_path
