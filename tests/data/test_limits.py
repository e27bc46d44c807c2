"""Input past a limit is refused before it can exhaust memory."""

import json
import subprocess
import sys

import pytest

from tests.data.reading import ROOT

EXPECTED = {
    "atoms": "limit of 1000000",
    "columns": "limit of 10000 columns",
    "line": "limit of 4 MiB",
    "zero bytes": "UTF-16 beyond the limit of 256 MiB",
    "frame": "limit of 256 MiB",
    "expanding frames": "limit of 200 times",
    "expanding blanks": "limit of 200 times",
    "expanding pickle": "limit of 200 times",
    "JSON entry": "limit of 64 MiB",
    "MTP atoms": "limit of 1000000",
    "ML_AB line": "limit of 4 MiB",
    "CP2K atoms": "limit of 1000000",
    "CP2K line": "limit of 4 MiB",
    "ABACUS run": "limit of 1024 MiB",
    "raw line": "limit of 4 MiB",
    "expanding HDF5": "limit of 200 times",
    "dense crystal": "2000 neighbours an atom",
    "dense cluster": "the limit is 2000",
    "one spot": "the limit is 2000",
    "images": "10000000 periodic images",
    "edges": "100000000 neighbours in one frame",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")
def test_each_limit_holds_under_a_memory_cap():
    command = [sys.executable, "-m", "tests.data.past_limits"]
    results = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=600))
    assert results.keys() == EXPECTED.keys()
    for name, (message, _) in results.items():
        assert EXPECTED[name] in message, name
