"""What checkpoints, the report and the watchdog cost a run. It takes `train`'s flags:

    mpirun -np 2 python -m tools.benchmark_upkeep --train_data_path data.xyz --from_scratch ...

They are timed inside the run, since the difference of two runs would drown in a machine's noise.
"""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from mpi_train.cli.main import main
from mpi_train.launcher import launched_as
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.training import job
from mpi_train.training.output import RunWriter
from mpi_train.training.report_refresh import ReportRefresh

seconds: Counter[str] = Counter()
calls: Counter[str] = Counter()


def time_calls(owner: object, name: str, clock: Callable[[], float]) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        start = clock()
        try:
            return method(*arguments)
        finally:
            seconds[name] += clock() - start
            calls[name] += 1

    setattr(owner, name, timed)


if __name__ == "__main__":
    time_calls(job, "train_to_the_end", time.perf_counter)
    time_calls(RunWriter, "save", time.perf_counter)
    time_calls(ReportRefresh, "after_epoch", time.perf_counter)
    time_calls(ReportRefresh, "finish", time.perf_counter)
    time_calls(Watchdog, "_watch", time.thread_time)  # its thread sleeps nearly all the time
    main()
    if launched_as()[0] == 0:
        training = seconds["train_to_the_end"]
        print(
            f"Of {training:.0f} s of training, {calls['save']} checkpoints took "
            f"{seconds['save'] / training:.2%}, the report "
            f"{seconds['after_epoch'] / training:.2%}, and the watchdog "
            f"{seconds['_watch'] / training:.3%}. "
            f"The last report took {seconds['finish']:.1f} s more."
        )
