"""A bad path, however it is bad, is one line and status 2, and leaves nothing behind."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mpi_train import Calculator, InputError, TrainConfig, train
from mpi_train.cli.main import COMMANDS
from mpi_train.config.option import fields_of, option_of
from mpi_train.errors import RunError
from mpi_train.files import write_whole
from tests import jobs
from tests.conftest import require

PREDICT = "predict --load_model_path absent.pth --data_path test.xyz"
INPUTS = [
    *(f"train --{name}_data_path" for name in ("train", "valid", "test", "replay")),
    "train --load_model_path",
    "train --config",
    "check --load_model_path",
    "predict --data_path test.xyz --load_model_path",
    f"{PREDICT} --data_path",
    f"{PREDICT} --config",
    "bench --data_path",
]
OUTPUT_FOLDERS = [
    *(f"train --{name}_path" for name in ("save", "cache", "mirror")),
    "train --enable_profiling --profiler_output_dir",
    "check --save_path",
    "example",
    "templates",
]
OUTPUT_FILES = [f"{PREDICT} --output", "bench --output"]
UNREACHABLE = {
    "~no_such_user/a.xyz": "no known user",
    "n" * 300 + ".xyz": "too long",
    "loop/a.xyz": "link",
}
UNWRITABLE = {
    "train.xyz/a.xyz": "train.xyz is a file",
    "new/" + "n" * 300 + ".xyz": "too long",
    "broken/a.xyz": "broken link",
}
# Root may enter any folder, unless it gives up that right.
AS_A_USER = ["setpriv", "--bounding-set", "-dac_override,-dac_read_search"]
FORBIDDEN = """
from mpi_train import Calculator, InputError
from mpi_train.cli.main import main

for command in {commands!r}:
    print("status", main(command.split()))
for model in ("locked", "locked/model.pth"):
    try:
        Calculator(model)
    except InputError as error:
        print("status", error.exit_status, error)
"""


def test_every_option_that_names_a_path_is_declared_as_one():
    for command in COMMANDS.values():
        for name, field in fields_of(command.config_class).items():
            is_path = name.endswith(("_path", "_dir", "folder", "output"))
            assert bool(option_of(field).path) == is_path, name


@pytest.mark.parametrize("command", [*INPUTS, *OUTPUT_FOLDERS, *OUTPUT_FILES])
def test_bad_paths(cli, workspace, command):
    Path("loop").symlink_to("loop")
    Path("broken").symlink_to("nowhere")
    os.mkfifo("pipe.xyz")
    cases = UNREACHABLE | ({} if command in INPUTS else UNWRITABLE)
    if command in OUTPUT_FOLDERS:
        cases["train.xyz"] = "it is a file"
    if command in OUTPUT_FILES:
        cases |= {".": "it is a folder", "a.xyz/": "it is a folder", "pipe.xyz": "no regular file"}
    before = set(workspace.iterdir())
    for path, cause in cases.items():
        *others, last = cli(*command.split(), path, status=2).splitlines()
        assert cause in last and path in last and "Error" not in "".join(others)
    assert set(workspace.iterdir()) == before


def test_folders_that_may_not_be_entered_or_written(workspace):
    Path("locked").mkdir(mode=0o000)
    Path("read_only").mkdir(mode=0o555)
    outputs = [*OUTPUT_FOLDERS, *OUTPUT_FILES]
    commands = [f"{command} locked/a.xyz" for command in [*INPUTS, *outputs]]
    commands += [f"{command} locked" for command in INPUTS]
    commands += [f"{command} read_only/a.xyz" for command in outputs]
    prefix = AS_A_USER if os.geteuid() == 0 else []
    require(not prefix or shutil.which("setpriv"), "there is no setpriv")
    script = [*prefix, sys.executable, "-c", FORBIDDEN.format(commands=commands)]
    done = subprocess.run(script, env=jobs.job_environment(), capture_output=True, text=True)
    Path("locked").chmod(0o700)
    output = done.stdout + done.stderr
    assert output.count("status 2") == output.count("Permission denied") == len(commands) + 2, (
        output
    )
    assert "Traceback" not in output


def test_python_refuses_them_too(workspace):
    with pytest.raises(InputError, match="--cache_path: it is a file"):
        train(TrainConfig(cache_path="train.xyz"))
    with pytest.raises(InputError, match="no known user"):
        Calculator("~no_such_user/model.pth")


@pytest.mark.parametrize("command", ["train", "check", PREDICT, "example"])
def test_a_deleted_working_directory(cli, tmp_path, monkeypatch, command):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert "working directory" in cli(*command.split(), status=2)


def test_the_longest_name_can_be_written_and_a_failure_gets_its_own_advice(tmp_path):
    write_whole(tmp_path / ("n" * 255), b"whole")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]
    with pytest.raises(RunError, match="renamed or deleted") as raised:
        write_whole(tmp_path / "gone" / "a", b"")
    assert "space" not in str(raised.value)
