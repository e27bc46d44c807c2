import pytest

from tests import jobs
from tests.training.population import in_turn, runs


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(in_turn.DRAWING, lambda *_: None)


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A folder with data, and each of `runs.COMMANDS` on one rank in a folder of its name."""
    folder = jobs.write_data(tmp_path_factory.mktemp("populations"))
    in_turn.run(
        folder, [(1, [*words, "--save_path", name]) for name, words in runs.COMMANDS.items()]
    )
    return folder
