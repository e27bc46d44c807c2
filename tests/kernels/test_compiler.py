"""Compiling once, sharing the cache, and falling back. A stand-in compiler saves the time."""

import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mpi_train.devices.device import Device
from mpi_train.devices.precision import Precision
from mpi_train.kernels.native import compiler
from mpi_train.kernels.native.calls import Pass
from mpi_train.model.autograd import PlainPredictor
from mpi_train.model.m3gnet.backends import choice as predictors
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.backends.native import NativePredictor
from mpi_train.model.m3gnet.backends.portable import PortablePredictor
from tests.kernels.comparing import forget_checks, library_or_skip
from tests.structures import amplified_model

load_afresh = compiler.load_library.__wrapped__


class Host:
    """An empty cache, and a compiler that copies the real library into place."""

    def __init__(self, folder, monkeypatch):
        self.cache, self.calls = folder / "cache" / "mpi_train", folder / "calls"
        self.compiler, self.warnings = folder / "compiler", []
        self.copy = f'for last; do :; done; cp "{library_or_skip()._name}" "$last"'
        self.script(self.copy)
        monkeypatch.setenv("CXX", str(self.compiler))
        monkeypatch.setenv("XDG_CACHE_HOME", str(self.cache.parent))
        monkeypatch.setattr(predictors, "load_library", functools.cache(load_afresh))

    def script(self, body):
        self.compiler.write_text(f'#!/bin/sh\necho >> "{self.calls}"\n{body}\n')
        self.compiler.chmod(0o755)

    @property
    def compilations(self):
        return len(self.calls.read_text())


@pytest.fixture
def host(tmp_path, monkeypatch, logged_warnings):
    host = Host(tmp_path, monkeypatch)
    host.warnings = logged_warnings
    forget_checks()
    yield host
    forget_checks()


def chosen(dtype=torch.float32, **settings):
    return type(make_predictor(amplified_model(dtype=dtype), Device(), **settings))


def test_the_choice_of_path(host):
    assert chosen(kernels="plain") is PlainPredictor
    assert chosen(torch.float64) is PortablePredictor
    assert not host.calls.exists()
    assert chosen() is NativePredictor
    for dtype in (torch.bfloat16, torch.float16):
        for emulated in (False, True):
            assert chosen(precision=Precision(dtype, emulated)) is NativePredictor
    assert not host.warnings


def test_the_cache_serves_later_runs_even_without_a_compiler(host):
    load_afresh()
    host.compiler.unlink()
    assert Path(load_afresh()._name).parent == host.cache


def test_another_processor_or_source_gets_its_own_library(host, monkeypatch, tmp_path):
    load_afresh()
    monkeypatch.setattr(compiler, "cpu_features", lambda: {"another"})
    load_afresh()
    monkeypatch.setattr(compiler, "SOURCE", shutil.copytree(compiler.SOURCE, tmp_path / "source"))
    load_afresh()
    (compiler.SOURCE / "simd.h").write_text("// changed")
    load_afresh()
    assert host.compilations == len(list(host.cache.iterdir())) == 3


def test_ranks_may_compile_at_once(host):
    with ThreadPoolExecutor(6) as ranks:
        libraries = list(ranks.map(lambda _: load_afresh(), range(6)))
    assert {library._name for library in libraries} == {str(*host.cache.iterdir())}


def test_a_cut_off_library_is_replaced(host):
    # In another process, since truncating a loaded library would crash this one.
    load = "from mpi_train.kernels.native.compiler import load_library; load_library()"
    subprocess.run([sys.executable, "-c", load], check=True, cwd=compiler.SOURCE.parents[3])
    (path,) = host.cache.iterdir()
    path.write_bytes(path.read_bytes()[:20000])
    assert load_afresh().unit_multiple() > 0
    assert host.compilations == 2


def test_an_unwritable_cache_is_done_without(host):
    host.cache.parent.write_text("a file where the folder would be")
    assert chosen() is NativePredictor


def test_a_compiler_without_openmp_still_serves(host):
    refusal = "echo \"clang: error: unsupported option '-fopenmp'\" >&2; exit 1"
    host.script(f'case "$*" in *-fopenmp*) {refusal};; esac\n{host.copy}')
    assert chosen() is NativePredictor
    serial = load_afresh()
    assert "".join(host.warnings).count("one thread") == 2 and host.compilations == 3
    host.script(host.copy)  # once OpenMP is installed
    assert load_afresh()._name != serial._name


@pytest.mark.parametrize(
    "end",
    ["kill -TERM $$", "echo 'c++: fatal error: Killed signal terminated cc1plus' >&2; exit 1"],
)
def test_a_compilation_that_is_cut_short_leaves_nothing_in_the_cache(host, end):
    host.script(f'case "$*" in *-fopenmp*) {end};; esac\n{host.copy}')
    with pytest.raises(compiler.NativeUnavailableError):
        load_afresh()
    assert host.compilations == 1 and not list(host.cache.glob("*"))


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "no C++ compiler"),
        ("echo 'simd.h:1: error: too old' >&2; exit 1", "too old"),
        ('for last; do :; done; echo rubbish > "$last"', "kernels-"),
    ],
)
def test_a_compiler_that_fails_means_one_warning_and_the_plain_path(host, script, reason):
    host.script(script) if script else host.compiler.unlink()
    assert chosen() is chosen() is PlainPredictor
    (warning,) = host.warnings
    assert reason in warning


@pytest.mark.parametrize("skipped", ["three_body_tangent", "encoder_reverse"])
def test_wrong_kernels_are_not_used(host, monkeypatch, skipped):
    run = Pass.run
    monkeypatch.setattr(Pass, "run", lambda *call: None if call[1] == skipped else run(*call))
    assert chosen() is chosen() is PlainPredictor
    (warning,) = host.warnings
    assert "differ from the plain model" in warning
