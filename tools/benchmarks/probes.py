"""Measurements inside a process of its own, which `runs.probe` starts.

The imports are late, since MatterSim's environment lacks mpi_train, and LAMMPS must precede torch.
"""

import contextlib
import inspect
import json
import os
import pkgutil
import resource
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WARM_UP = 6  # steps; torch.compile needs several, since the number of edges changes


def command(words: list[str], functions: dict[str, str]) -> dict[str, Any]:
    """Runs mpi_train, and times each call of `functions`, which are given as "module:name".

    Under each of their keys it returns [calls, (start, end), (wall, the thread's CPU)] in seconds.
    Timing from inside is exact, where the difference of two runs would drown in noise.
    """
    from mpi_train.cli.main import main
    from mpi_train.launcher import start_mpi
    from mpi_train.workflows.lammps.installation import load_for_pair_style

    start_mpi()
    if words[0] == "lammps":
        load_for_pair_style()
    found: dict[str, Any] = {key: _record_calls(name) for key, name in functions.items()}
    found["private GB"] = 0.0

    def watch_memory() -> None:
        """Mapped files are left out: a host's ranks share them, and the kernel can drop them."""
        while True:
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            found["private GB"] = max(found["private GB"], 1024e-9 * int(kilobytes))
            time.sleep(0.02)

    threading.Thread(target=watch_memory, daemon=True).start()
    if (status := main(words)) not in (0, 75):
        sys.exit(status)
    return found | {"peak GB": _peak_gigabytes()}


def _record_calls(function: str) -> list[list[list[float]]]:
    place, _, name = function.replace(":", ".").rpartition(".")
    owner, calls = pkgutil.resolve_name(place), []
    original = getattr(owner, name)

    @contextlib.contextmanager
    def timing() -> Iterator[None]:
        start = [time.perf_counter(), time.thread_time()]
        try:
            yield
        finally:
            calls.append([start, [time.perf_counter(), time.thread_time()]])

    @contextlib.contextmanager
    def timed_context(*arguments: Any) -> Iterator[Any]:
        with timing(), original(*arguments) as value:
            yield value

    is_context = inspect.isgeneratorfunction(inspect.unwrap(original))
    setattr(owner, name, timed_context if is_context else timing()(original))
    return calls


def predictions(file: str, model: str, repeats: int) -> tuple[float, float]:
    """The least CPU seconds of a prediction with its neighbour search, and the peak in GB."""
    import ase.io

    from mpi_train import Calculator

    atoms, calculator, seconds = ase.io.read(file), Calculator(model, "cpu"), []
    for _ in range(repeats):
        atoms.translate([3, 0, 0])  # so far that the neighbours are searched again
        start = time.process_time()
        calculator.get_forces(atoms)
        seconds.append(time.process_time() - start)
    return min(seconds), _peak_gigabytes()


def verlet_steps(
    file: str,
    model: str,
    stock_options: dict[str, bool] | None,
    steps: int,
    in_nep_cpu: bool = False,
) -> tuple[list[float], float]:
    """Each step's CPU seconds, and the last energy. With `stock_options`, of MatterSim."""
    import ase.io
    from ase.md.verlet import VelocityVerlet

    atoms = ase.io.read(file)
    if in_nep_cpu:
        from nep_adapters.ase import NepAseCalculator

        atoms.calc = NepAseCalculator(f"{model}/nep.txt")
    elif stock_options is None:
        from mpi_train import Calculator

        atoms.calc = Calculator(model, "cpu")
    else:
        from mattersim.forcefield import MatterSimCalculator

        potential = MatterSimCalculator.from_checkpoint(model, device="cpu").potential
        atoms.calc = MatterSimCalculator(potential, device="cpu", **stock_options)
    integrator, seconds = VelocityVerlet(atoms, 0.5 * ase.units.fs), []
    for _ in range(WARM_UP + steps):
        start = time.process_time()
        integrator.step()
        seconds.append(time.process_time() - start)
    return seconds[WARM_UP:], float(atoms.get_potential_energy())


def _peak_gigabytes() -> float:
    """Resident, of this process and its largest child."""
    own = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return 1024e-9 * (int(own) + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)


if __name__ == "__main__":
    function, arguments, folder = sys.argv[1:]
    result = pkgutil.resolve_name(function)(*json.loads(arguments))
    Path(folder, os.environ.get("OMPI_COMM_WORLD_RANK", "0")).write_text(json.dumps(result))
