"""The manual's commands, code and links."""

import re
import shlex

import numpy as np
import pytest
from ase.calculators.emt import EMT

from mpi_train.cli.main import COMMANDS
from mpi_train.config.flags import split_flags, values_from_flags
from mpi_train.config.option import fields_of
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from tests import jobs
from tools import option_reference

PAGES = sorted([*jobs.REPOSITORY.glob("*.md"), *jobs.REPOSITORY.glob("docs/**/*.md")])
MOST_WORDS = 20_000
PROGRAM = r"(?:python -m mpi_train|launch/(?:tcp|ucx|ucx_cuda)\.sh|(?:tcp|ucx\w*)\.sbatch)(?= |$)"
LAUNCH_OPTIONS = {"hosts", "hostfile", "interface", "venv", "setup", "forward", "ulfm", "launcher"}
OTHER_PROGRAMS_FLAGS = {"deps", "data", "overlap"}  # pip's --no-deps, one of tools/, and srun's


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def name_of(page):
    return str(page.relative_to(jobs.REPOSITORY))


def links_in(page):
    """Each link's target, and its anchor or ""."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def test_the_manual_is_short():
    pages = [jobs.REPOSITORY / "README.md", *jobs.REPOSITORY.glob("docs/*.md")]
    assert sum(len(page.read_text("utf-8").split()) for page in pages) <= MOST_WORDS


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
    spans = re.findall(r"`([^`\n]+)`", text)
    spans = [span for span in spans if span.startswith("--") or re.search(PROGRAM, span)]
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


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in links_in(page):
        assert target.exists()
        if anchor:
            text = re.sub(r"^```.*?^```", "", target.read_text("utf-8"), flags=re.M | re.S)
            headings = re.findall(r"^#+ (.*)", text, re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_map_of_the_code_has_every_folder():
    text = (jobs.REPOSITORY / "docs/dev/architecture.md").read_text("utf-8")
    folders = {path.name for path in jobs.REPOSITORY.glob("mpi_train/[a-z]*") if path.is_dir()}
    assert set(re.findall(r"^\| `(\w+)` \|", text, re.M)) == folders


def test_every_module_in_the_text_exists():
    text = "".join(page.read_text("utf-8") for page in PAGES if page.name != "CHANGELOG.md")
    folders = ("mpi_train", "tests", "tools")
    present = [str(path) for name in folders for path in jobs.REPOSITORY.glob(f"{name}/**/*.py")]
    named = set(re.findall(r"`(\w+/[\w/]+\.py)`", text))
    named |= {
        f"tools/{name}".replace(".", "/")
        for name in re.findall(r"-m tools\.([a-z_.]*[a-z])\b(?!\.)", text)
    }
    missing = {name for name in named if not any(f"/{name}" in path for path in present)}
    assert len(named) > 20 and not missing


def test_every_page_is_linked_from_another():
    linked = {target for page in PAGES for target, _ in links_in(page) if target != page}
    assert {name_of(page) for page in PAGES if page not in linked} <= {"README.md"}


def test_the_pages_that_the_code_names_exist():
    folders = ("mpi_train", "launch", "slurm", "tools", "tests")
    files = [file for name in folders for file in (jobs.REPOSITORY / name).rglob("*")]
    sources = [file.read_text("utf-8") for file in files if file.suffix in (".py", ".sh")]
    named = {page for text in sources for page in re.findall(r"\bdocs/[\w/]+\.md", text)}
    assert named and named <= {name_of(page) for page in PAGES}


@pytest.mark.parametrize("name", ["docs/quickstart_zh.md", "docs/python.md"])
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
