"""The tools take too long to run here, so this keeps them in step with the package and the docs."""

import importlib
import pkgutil
import re

from tests import jobs
from tools.benchmarks import __main__ as benchmarks

SOURCES = sorted(jobs.REPOSITORY.glob("tools/**/*.py"))


def test_all_that_the_tools_import_or_time_exists():
    for file in SOURCES:
        importlib.import_module(".".join(file.relative_to(jobs.REPOSITORY).with_suffix("").parts))
        for function in re.findall(r'"((?:mpi_train|tools)\.[\w.]+:[\w.]+)"', file.read_text()):
            assert callable(pkgutil.resolve_name(function))


def test_the_pages_name_every_benchmark_and_no_other():
    text = "".join(page.read_text("utf-8") for page in jobs.REPOSITORY.glob("docs/benchmarks/*"))
    commands = re.findall(r"python -m tools\.benchmarks ([^`#\n]*)", text)
    named = {case for line in commands for case in benchmarks.parse(line.split())[1]}
    assert named == {case for page in benchmarks.PAGES for case in benchmarks.parse([page])[1]}


def test_the_projection_is_that_of_its_page(tmp_path, capsys):
    benchmarks.main(["plan", "projection", "--output", str(tmp_path)])
    rows = [re.findall(r"\S+ / \S+", line) for line in capsys.readouterr().out.splitlines()]
    page = (jobs.REPOSITORY / "docs/network.md").read_text("utf-8")
    assert [f"| {' | '.join(row)} |" in page for row in rows if row] == [True] * 6
