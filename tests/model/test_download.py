"""Fetching the released models, by the real pip, from an index and a repository on loopback."""

import contextlib
import functools
import hashlib
import http.server
import os
import re
import subprocess
import sys
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from mpi_train.errors import InputError
from mpi_train.model import pretrained, release_sources
from tests import jobs

SMALL, LARGE = pretrained.RELEASES
CONTENTS = {SMALL: b"small weights" * 100, LARGE: b"large weights" * 500}
CACHE = "home/.local/mattersim/pretrained_models"
INDEX = "t0ken/simple"
WHEEL = f"{INDEX}/mattersim/mattersim-1.0.0rc8-cp39-cp39-manylinux2014_x86_64.whl"


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.path = re.sub("^http://[^/]*", "", self.path)  # as a proxy gets it
        time.sleep(self.server.delays.get(self.path.split("/")[1], 0))
        with contextlib.suppress(ConnectionError):  # the client may have given up
            super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` as the only index and repository that a user with an empty home knows."""
    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        running.requests, running.delays = [], {}  # seconds, by top folder
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{running.server_port}"
        for name in [name for name in os.environ if name.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"http://al1ce:s3cret@{address}/{INDEX}")
        monkeypatch.setenv("MPI_TRAIN_MODEL_URL", f"http://{address}/repository")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        (tmp_path / "repository").mkdir()
        yield running
        running.shutdown()


@pytest.fixture
def sources(server, tmp_path, monkeypatch):
    """Both sources have small stand-ins, known by git's own checksums."""
    (tmp_path / WHEEL).parent.mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / WHEEL, "w") as wheel:
        about = "mattersim-1.0.0rc8.dist-info"
        metadata = "Metadata-Version: 2.1\nName: mattersim\nVersion: 1.0.0rc8\nRequires-Dist: torch"
        wheel.writestr(f"{about}/METADATA", metadata)
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\n")
        for name, content in CONTENTS.items():
            wheel.writestr(f"mattersim/pretrained_models/{name}", content)
            (tmp_path / "repository" / name).write_bytes(content)
            blob_id = subprocess.check_output(["git", "hash-object", "--stdin"], input=content)
            monkeypatch.setitem(pretrained.RELEASES, name, blob_id.decode().strip())
    digest = hashlib.sha256((tmp_path / WHEEL).read_bytes()).hexdigest()
    monkeypatch.setattr(release_sources, "WHEEL_SHA256", digest)
    return server


@pytest.fixture
def no_pip(monkeypatch):
    """Which also spares the second that pip takes to start."""
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(release_sources, "sysconfig", Mock(get_path=lambda _: os.devnull))
    monkeypatch.setattr(release_sources, "shutil", Mock(which=lambda _: None))


def cached(tmp_path):
    return {path.name: path.read_bytes() for path in (tmp_path / CACHE).glob("*")}


def test_one_wheel_fills_stocks_cache_with_both_models(sources, cli, tmp_path):
    assert str(tmp_path / CACHE / SMALL) in cli("download")
    assert cached(tmp_path) == CONTENTS
    assert sources.requests == [f"/{INDEX}/mattersim/", f"/{WHEEL}"]
    assert LARGE in cli("download", "1m", "MatterSim-v1.0.0-5M")
    assert pretrained.find_model("MatterSim-v1.0.0-5M.pth") == tmp_path / CACHE / LARGE
    assert len(sources.requests) == 2
    assert not list(tmp_path.glob("mpi_train-wheel-*"))


def test_an_unknown_name_is_refused_before_any_download(sources, cli):
    assert "no released model '7m'" in cli("download", "1m", "7m", status=2)
    assert not sources.requests


def test_pips_rules_for_installing_do_not_stand_in_the_way(sources, tmp_path, monkeypatch):
    (tmp_path / "pins.txt").write_text("mattersim==1.2.3\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "pins.txt"))
    monkeypatch.setenv("PIP_NO_BINARY", ":all:")
    monkeypatch.setenv("PIP_REQUIRE_HASHES", "1")
    pretrained.cached_release(SMALL)
    assert cached(tmp_path) == CONTENTS


@pytest.fixture
def pip_conf(server, tmp_path, monkeypatch):
    """Writes the only set-up that pip has. To pip, 127.1 is not this host, and so needs trust."""
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1,127.1")
    monkeypatch.setenv("MPI_TRAIN_MODEL_URL", (tmp_path / "nothing").as_uri())
    host = f"127.1:{server.server_port}"
    places = {"host": host, "index": f"http://al1ce:s3cret@{host}/{INDEX}", "folder": tmp_path}
    # The empty ones hide what this machine may have set up.
    usual = "[global]\nlog = {folder}/pip.log\nextra-index-url =\nfind-links =\nproxy =\n"
    return lambda text: (tmp_path / "pip.conf").write_text((usual + text).format(**places))


SETUPS = {
    "trusted host": "index-url = {index}\n[install]\ntrusted-host =\n  127.2\n  {host}",
    "index": "index-url = http://{host}/other\ntrusted-host = {host}\n"
    "[install]\nindex_url = {index}\nuser = true\ntarget = /nowhere",
    "extra index and proxy": "index-url = http://{host}/other\ntrusted-host = {host}\n"
    "[install]\nextra-index-url = {index}\nproxy = http://bob:s3cret@{host}",
}


@pytest.mark.parametrize("setup", SETUPS)
def test_pips_setup_for_installing_is_followed_and_no_secret_is_shown(
    sources, pip_conf, cli, tmp_path, monkeypatch, setup
):
    pip_conf(SETUPS[setup])
    monkeypatch.setattr(subprocess, "run", run := Mock(wraps=subprocess.run))
    output = cli("download")
    assert cached(tmp_path) == CONTENTS and not (tmp_path / "pip.log").exists()
    assert all(path.startswith("http://") == ("proxy" in setup) for path in sources.requests)
    shown = output + str([call.args for call in run.call_args_list])
    assert not any(secret in shown for secret in ("al1ce", "s3cret", "t0ken"))


def test_an_index_that_pip_does_not_trust_is_named_as_the_cause(sources, pip_conf, cli):
    pip_conf("index-url = {index}\n[install]\ntimeout = 60")
    output = cli("download", status=2)
    assert "Name its host as `trusted-host`" in output and "PIP_TIMEOUT set as under" in output
    assert "s3cret" not in output and not sources.requests


def test_pips_precedence_is_kept(server, tmp_path, monkeypatch):
    files = {
        "site_wide/pip/pip.conf": "[install]\ncert = site.pem\nclient-cert = me.pem\nproxy = a",
        "home/.config/pip/pip.conf": "[install]\ncert = user.pem\nproxy =\nindex-url = b\n"
        "default-timeout = 1\nfind-links = c\n[download]\nfind-links = d",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    for name in ("PIP_CONFIG_FILE", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "site_wide"))
    for name in ("PIP_TIMEOUT", "PIP_USER", "PIP_QUIET"):  # beside PIP_INDEX_URL
        monkeypatch.setenv(name, "1")
    found = release_sources.install_variables([sys.executable, "-m", "pip"], timeout=100)
    assert found == {"PIP_CERT": "user.pem", "PIP_CLIENT_CERT": "me.pem"}


def test_an_environment_without_pip_borrows_one(sources, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    monkeypatch.setenv("PATH", jobs.job_environment()["PATH"])
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
    monkeypatch.setitem(sys.modules, "pip", None)
    pretrained.cached_release(SMALL)
    assert cached(tmp_path) == CONTENTS


def test_the_repository_serves_where_the_index_stalls(sources, tmp_path, monkeypatch):
    sources.delays["t0ken"] = 3
    monkeypatch.setattr(release_sources, "PIP_LIMIT_SECONDS", 1)
    pretrained.cached_release(LARGE)
    assert cached(tmp_path) == {LARGE: CONTENTS[LARGE]}


def test_downloads_with_the_wrong_checksum_are_not_kept(sources, tmp_path):
    for path in (tmp_path / WHEEL, tmp_path / "repository" / SMALL):
        path.write_bytes(b"<html>Please log in</html>")
    with pytest.raises(InputError, match=r"index: .*wrong checksum.*\n.*pth: .*wrong checksum"):
        pretrained.cached_release(SMALL)
    assert not cached(tmp_path)


def test_a_failure_names_both_sources_and_the_place_but_no_secret(
    server, cli, tmp_path, monkeypatch
):
    server.delays["t0ken"] = 0.5
    monkeypatch.setenv("PIP_TIMEOUT", "0.05")
    output = cli("download", "5m", status=2)
    assert "pip's package index: the index does not answer" in output
    assert f"/repository/{LARGE}: File not found" in output
    assert f"put it at {tmp_path / CACHE / LARGE}" in output
    assert not any(secret in output for secret in ("al1ce", "s3cret", "t0ken"))


def test_a_damaged_file_is_replaced_and_kept(sources, no_pip, cli, tmp_path):
    (tmp_path / CACHE).mkdir(parents=True)
    (tmp_path / CACHE / SMALL).write_bytes(b"cut off")
    assert "wrong checksum and was replaced" in cli("download")
    assert cached(tmp_path) == {SMALL: CONTENTS[SMALL], f"{SMALL}.old": b"cut off"}


def test_a_damaged_file_is_not_used_offline(server, no_pip, tmp_path):
    (tmp_path / CACHE).mkdir(parents=True)
    (tmp_path / CACHE / SMALL).write_bytes(b"cut off")
    with pytest.raises(InputError, match=r"(?s)there is no pip.*checksum differs"):
        pretrained.cached_release(SMALL)


def test_a_home_that_cannot_be_written_costs_one_download(sources, no_pip, cli, tmp_path):
    (tmp_path / "home").touch()  # permissions would not stop root
    assert "is kept in" in cli("download")
    assert pretrained.cached_release(SMALL).read_bytes() == CONTENTS[SMALL]
    assert len(sources.requests) == 1


def test_jobs_may_download_at_once(sources, no_pip, tmp_path):
    sources.delays["repository"] = 0.2
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(pretrained.cached_release, [SMALL] * 4)) == {tmp_path / CACHE / SMALL}
    assert cached(tmp_path) == {SMALL: CONTENTS[SMALL]}


def test_a_slow_download_is_not_taken_for_a_stall(released_model, server, tmp_path):
    (tmp_path / "repository" / SMALL).symlink_to(released_model)
    server.delays["repository"] = 5
    flags = ["--epochs", 1, "--stall_timeout", "3s", "--no-enable_op_fusion"]
    output = jobs.run(jobs.write_data(tmp_path, train=2, valid=1), flags, ranks=2)
    assert f"Downloading {SMALL} from http://" in output
