"""Filling a page's template. Every value is escaped, so users' text stays text."""

import functools
import time
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mpi_train.files import write_whole


def write_page(path: Path, template: str, **values: Any) -> None:
    """`template` is a path within the package, such as report/page.html."""
    written = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    page = _environment().get_template(template).render(written=written, **values)
    write_whole(path, page.encode(errors="replace"))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpi_train", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["plotly"] = get_plotlyjs()
    return environment
