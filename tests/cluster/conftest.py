import shutil

import pytest

from tests import jobs
from tests.cluster.rig import Rig, host_environment, why_unavailable
from tests.cluster.training import ARGUMENTS
from tests.conftest import require


@pytest.fixture
def rig(request):
    """Two hosts, or as many as the test's indirect parameter says."""
    require(not why_unavailable(), why_unavailable())
    require(shutil.which("mpirun", path=host_environment()["PATH"]), "there is no mpirun")
    with Rig(getattr(request, "param", 2)) as rig:
        yield rig


@pytest.fixture
def folder(rig, tmp_path):
    """A working directory with data. Every other host has an empty one of its own there."""
    for host in rig.hosts[1:]:
        rig.hide(host, tmp_path)
    return jobs.write_data(tmp_path)


@pytest.fixture(scope="session")
def one_rank_run(tmp_path_factory):
    """The run folder of ARGUMENTS on one rank."""
    require(not why_unavailable(), why_unavailable())
    folder = jobs.write_data(tmp_path_factory.mktemp("one_rank"))
    jobs.run(folder, ARGUMENTS)
    return folder / "results"
