import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from mpi_train.cli.settings import read_settings
from mpi_train.config.given import is_given
from mpi_train.config.option import fields_of
from mpi_train.config.toml_file import to_toml
from mpi_train.config.train import TrainConfig
from mpi_train.errors import InputError
from tests.jobs import REPOSITORY


def settings(flags="", toml=None, encoding="utf-8"):
    if toml is not None:
        Path("mpi_train.toml").write_text(toml, encoding)
    return read_settings("train", flags.split())


def test_a_flag_beats_the_file_which_beats_the_default(workspace):
    config = settings("--batch-size=8 --no-use-amp", "batch_size = 2\nuse-amp = true\nepochs = 5")
    assert (config.batch_size, config.use_amp, config.epochs, config.seed) == (8, False, 5, 42)
    Path("other.toml").write_text("seed = 1")
    assert (settings("--config other.toml").seed, settings("--config other.toml").epochs) == (
        1,
        None,
    )


def test_a_flag_replaces_its_alternative_in_the_file(workspace):
    assert not settings("--load_model_path m.pth", "from_scratch = true").from_scratch
    assert settings("--valid_fraction 0.1", "valid_data_path = 'a.xyz'").valid_data_path == ()


def test_neps_files_are_the_default_data(workspace):
    assert (settings().train_data_path, settings().valid_data_path) == (
        ("train.xyz",),
        ("test.xyz",),
    )
    assert settings("--train_data_path a b").valid_data_path == ()
    assert settings("--test_data_path ./test.xyz").valid_data_path == ()
    Path("train.xyz").unlink()
    with pytest.raises(InputError, match=r"no train\.xyz"):
        settings()


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("30m", 1800), ("1.5h", 5400), ("7", 7)]
)
def test_times(workspace, text, seconds):
    assert settings(f"--max_time {text}").max_time == seconds


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(workspace, encoding):
    assert settings(toml="# Å\r\nlr = 1e-3\r\n", encoding=encoding).lr == 1e-3


@pytest.mark.parametrize(
    ("flags", "toml", "expected"),
    [
        ("--no-use_ampp", None, "nearest known one is --no-use_amp"),
        ("--epocs 3", None, "nearest known one is --epochs"),
        ("--xyzzy", None, "--help lists the known ones"),
        ("--epochs", None, "--epochs needs a value"),
        ("--epochs 2.5", None, "a whole number"),
        ("--epochs 1 2", None, "takes one value"),
        ("--lr nan", None, "a finite number"),
        ("--units 100000", None, "--units must be at most 4,096"),
        ("--num_blocks 1000000", None, "--num_blocks must be at most"),
        ("--cutoff 1e300", None, "--cutoff must be at most"),
        ("--epochs 1e300", None, "--epochs must be at most"),
        ("--huber_delta 1e300", None, "--huber_delta must be at most"),
        ("--optimizer snes --population 1e9", None, "--population must be at most"),
        ("--population_mode committee --population 5000", None, "at most 1,000"),
        ("--type_map Cu Au --type_map Au Cu", None, "given twice"),
        ("--config a.toml --config b.toml", None, "given once"),
        ("--batch_size 0", None, "at least 1"),
        ("--max_time 1:30:00", None, "a time such as"),
        ("--device gpu", None, "one of auto, npu, cuda"),
        ("--use_amp maybe", None, "true or false"),
        ("--use_amp --dtype float64", None, "exclude each other"),
        ("--config absent.toml", None, "absent.toml"),
        ("", "batchsize = 4", "nearest known one is batch_size"),
        ("", "epochs = true", "mpi_train.toml: epochs needs a whole number"),
        ("", "save_path = 3", "needs text"),
        ("", "overwrite = true", "command line only"),
        ("", "[train]\nlr = 1", "starts a table"),
        ("", "step_size = 1\nstep-size = 2", "set twice"),
        ("", "\nlr = 0,001", "line 2"),
        ("", "lr =\u00a00.1\nseed = 1", r"'lr =\\xa00\.1'"),
    ],
)
def test_mistakes_are_explained(workspace, flags, toml, expected):
    with pytest.raises(InputError, match=expected):
        settings(flags, toml)


def test_a_repeated_flag_adds_to_a_list_and_replaces_a_value(workspace):
    for name in ("train_data_path", "valid_data_path", "test_data_path", "replay_data_path"):
        config = settings(f"--{name} a b --lr 1 --{name}=c --lr 2", f"{name} = 'from_the_file'")
        assert (getattr(config, name), config.lr) == (("a", "b", "c"), 2)
    assert settings("--accept units --accept density").accept == ("units", "density")


@pytest.mark.parametrize("as_numpy", [lambda value: np.array([value])[0], np.array])
def test_numpy_values_become_plain_ones_even_where_they_equal_the_default(as_numpy):
    for name, field in fields_of(TrainConfig).items():
        if type(field.default) in (bool, int, float):
            given = {name: as_numpy(field.default)}
            for config in (TrainConfig(**given), dataclasses.replace(TrainConfig(), **given)):
                assert repr(getattr(config, name)) == repr(field.default) and is_given(config, name)


def test_python_values_take_their_options_types():
    config = TrainConfig(force_loss_ratio=1, seed=42.0, from_scratch=0, device=np.str_("cpu"))
    assert to_toml(config) == to_toml(TrainConfig(device="cpu"))
    for paths in (lambda: np.array(["a", "b"]), lambda: {"b", "a"}, lambda: map(Path, "ab")):
        assert TrainConfig(train_data_path=paths()).train_data_path == ("a", "b")
        assert dataclasses.replace(config, test_data_path=paths()).test_data_path == ("a", "b")
    for bad in ({"lr": np.ones(2)}, {"seed": None}, {"train_data_path": iter([])}):
        with pytest.raises(InputError, match=f"{next(iter(bad))} needs"):
            TrainConfig(**bad)


def test_settings_survive_being_written(workspace):
    config = TrainConfig(train_data_path=['a "b".xyz', Path("Å")], max_time="2h", use_amp=False)
    assert settings(toml=to_toml(config)) == config


def test_help_needs_neither_mpi_nor_torch():
    """Nor OpenSSL, which would keep conda-forge's LAMMPS from loading its own."""
    script = (
        "import sys; from mpi_train.cli.main import main; main(['--help']);"
        "assert not {'torch', 'mpi4py', 'numpy', 'ssl'} & set(sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True)
    assert all(name in output for name in fields_of(TrainConfig))


@pytest.mark.parametrize(
    "flags",
    [
        "--step_size 3 --scheduler linear",
        "--step_size 3 --scheduler cosine",
        "--energy_loss_growth 100 --no-include_energy",
        "--offset_per_file --no-include_energy",
        "--amp_dtype fp16 --no-use_amp",
        "--profiler_output_dir traces",
    ],
)
def test_an_option_without_effect_is_refused(workspace, flags):
    with pytest.raises(InputError, match=f"{flags.split()[0]} has no effect"):
        settings(flags).refuse_options_without_effect()


def test_mattersims_flags_without_effect_are_only_named(workspace, logged_warnings):
    settings("--ckpt_interval 5 --step_size 3").refuse_options_without_effect()
    (warning,) = logged_warnings
    assert "--ckpt_interval has no effect without --save_checkpoint" in warning


def test_a_runs_settings_file_starts_another_run(reference, workspace, logged_warnings):
    flags = f"--config {reference}/results/config.toml --scheduler linear"
    settings(flags).refuse_options_without_effect()
    assert not logged_warnings


def test_a_word_like_no_command_gets_no_suggestion(cli):
    assert "The known ones are train, predict" in cli("relax", status=2)
    assert "The nearest one is predict" in cli("perdict", status=2)
