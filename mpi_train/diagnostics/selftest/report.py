"""Judging the paths' findings, and the text of the report."""

import json
import platform

from mpi_train import __version__
from mpi_train.config.selftest import PATHS
from mpi_train.devices.child_process import Outcome
from mpi_train.tables import format_table

REFERENCE = "reference"  # the name of the outcome that is no path's
TITLE = "Self-test of mpi_train"
CHECKS, TIMES = ("forces", "gradient", "learned"), ("cells", "water", "dynamics")
# Of the relative errors of CHECKS, by the precision of training. Forces are always in fp32.
TOLERANCES = {"fp32": (1e-3, 1e-3, 0.1), "fp16": (1e-3, 0.05, 0.2), "bf16": (1e-3, 0.2, 0.3)}
LINES_OF_OUTPUT = 60
LEGEND = """\
forces, gradient, learned: relative errors against the plain model on the CPU. The last is of the
  amount by which a short training lowers the loss.
cells, water: ms per training step, for 8 small cells and for 4 cells of water, with the speed
  relative to stock. Ours take the default fine-tuning step, and stock takes its own, with Adam.
dynamics: ms per call of the ASE calculator, for one cell of water."""


def fault_of(name: str, outcome: Outcome) -> str:
    """What is wrong with a path. Empty if it has passed."""
    found = outcome.findings
    tolerances = TOLERANCES[found.get("precision", "fp32")]
    for check, tolerance in zip(CHECKS, tolerances, strict=True):
        if not found.get(check, 0) <= tolerance:
            return f"differs from the CPU in {check}"
    if outcome.failure:
        return outcome.failure
    if not found.keys() & set(CHECKS):
        return "not checked, since the CPU's results are missing"
    is_off = not (found.get("launches") and found.get("can_capture"))
    return "graphs were not captured" if PATHS[name].flags["graph_capture"] and is_off else ""


def summary(outcomes: dict[str, Outcome]) -> str:
    paths = {name: outcome for name, outcome in outcomes.items() if name != REFERENCE}
    stock = paths["stock"].findings if "stock" in paths else {}
    rows = []
    for name, outcome in paths.items():
        found = outcome.findings
        errors = [f"{found[key]:.0e}" if key in found else "-" for key in CHECKS]
        times = [_time(found.get(key), stock.get(key)) for key in TIMES]
        how = "/".join(found[key] for key in ("kernels", "precision") if key in found) or "fp32"
        verdict = fault_of(name, outcome) or "ok"
        rows.append([name, how, *errors, *times, verdict])
    return f"{format_table(['path', 'with', *CHECKS, *TIMES, 'verdict'], rows)}\n\n{LEGEND}"


def report(outcomes: dict[str, Outcome], settings: dict[str, object]) -> str:
    about = outcomes[REFERENCE].findings
    software = {"Python": platform.python_version()} | about.get("software", {})
    parts = [
        f"{TITLE} {__version__} on {about.get('device', 'no device')}\n{platform.platform()}\n"
        + ", ".join(f"{name} {version}" for name, version in software.items())
        + f"\n{json.dumps(settings)}",
        summary(outcomes),
    ]
    for name, outcome in outcomes.items():
        lines = [f"== {name}: {outcome.failure or 'ended'} ({outcome.seconds:.0f} s)"]
        output = outcome.output.splitlines()
        if len(output) > 2 * LINES_OF_OUTPUT:
            output[LINES_OF_OUTPUT:-LINES_OF_OUTPUT] = ["..."]
        parts.append("\n".join([*lines, json.dumps(outcome.findings), *output]))
    return "\n\n".join(parts) + "\n"


def _time(seconds: float | None, of_stock: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1e3 * seconds:,.1f}" + (f" ({of_stock / seconds:.1f}x)" if of_stock else "")
