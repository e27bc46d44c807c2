"""The manual's commands, code and links."""

import re
import shlex

import numpy as np
import pytest
from ase.calculators.emt import EMT

from mpi_train.cli.main import COMMANDS
from mpi_train.config.flags import split_flags, values_from_flags
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.config.values import fields_of
from tests import jobs
from tools import option_reference

PAGES = sorted([*jobs.REPOSITORY.glob("*.md"), *jobs.REPOSITORY.glob("docs/*.md")])
PROGRAM = r"(?:python -m mpi_train|launch/(?:tcp|ucx|ucx_cuda)\.sh|\w+\.sbatch)(?= |$)"
LAUNCH_OPTIONS = {"hosts", "hostfile", "interface", "venv", "setup", "forward", "ulfm", "launcher"}
OTHER_PROGRAMS_FLAGS = {"deps", "frames"}  # pip's --no-deps, and one of tools/


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def test_the_option_reference_is_current():
    is_current = option_reference.PAGE.read_text("utf-8") == option_reference.reference()
    assert is_current, "Run: python -m tools.option_reference"


def test_every_command_is_accepted():
    scripts = [block for page in PAGES for block in blocks(page, "bash|sh|diff")]
    lines = re.findall(rf"{PROGRAM}(.*)", "".join(scripts).replace("\\\n", ""), re.M)
    assert len(lines) > 15
    for line in lines:
        words = shlex.split(re.sub(r'\$\w+|"$', "", line), comments=True)
        # A command follows the launch script's options, each of which has one value.
        while words and words[0].removeprefix("--") in LAUNCH_OPTIONS:
            del words[: 1 if words[0] == "--ulfm" else 2]
        name = words.pop(0) if words and words[0] in COMMANDS else "train"
        flags = split_flags(COMMANDS[name].flags_from(words))
        flags = [flag for flag in flags if flag.name != "config"]
        config_class = COMMANDS[name].config_class
        config_class(**values_from_flags(config_class, flags))


def test_every_flag_in_the_text_exists():
    known = {name for command in COMMANDS.values() for name in fields_of(command.config_class)}
    text = "".join(page.read_text("utf-8") for page in PAGES)
    spans = re.findall(r"`(--[^`\n]+)`", text)
    named = {flag for span in spans for flag in re.findall(r"--(?:no-)?([a-z][\w-]*)", span)}
    scripts = "".join(path.read_text() for path in jobs.REPOSITORY.glob("launch/*.sh"))
    known |= {"config", "help", "version", "no-", *re.findall(r"--([a-z][\w-]*)", scripts)}
    unknown = {flag for flag in named - known if flag.replace("-", "_") not in known}
    assert {"lr", "batch_size"} <= named and unknown <= OTHER_PROGRAMS_FLAGS


def test_every_settings_file_is_accepted(tmp_path):
    files = [block for page in PAGES for block in blocks(page, "toml")]
    for text in files:
        (tmp_path / "settings.toml").write_text(text, "utf-8")
        TrainConfig(**values_from_toml(TrainConfig, tmp_path / "settings.toml"))
    assert files


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["README.md", "docs/quickstart_zh.md", "docs/python.md"])
def test_the_python_runs(stock, trained_example, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for entry in ("train.xyz", "results"):
        (tmp_path / entry).symlink_to(trained_example / entry)
    names = {}
    for block in blocks(jobs.REPOSITORY / name, "python"):
        exec(block, names)
    # The example's labels are EMT's, so the page's calculator must be close to that.
    atoms = names["atoms"]
    atoms.rattle(0.05, seed=0)
    expected = EMT().get_forces(atoms)
    assert np.linalg.norm(atoms.get_forces() - expected) < 0.5 * np.linalg.norm(expected)
