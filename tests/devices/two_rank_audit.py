"""The trainer's step on the stand-in, under mpirun. Each rank writes what it saw as JSON."""

import json
from pathlib import Path

import numpy as np
import torch

from mpi_train.devices.precision import Precision
from mpi_train.launcher import start_mpi

FIRST_UPDATE, STEPS = 1016, 12  # the eighth has a search for axes, and an outer step


def main():
    from mpi_train.parallel.world import join_world
    from mpi_train.step.synchronous import Requests
    from tests.devices.npu_registry import Trace
    from tests.devices.real_step import FRAMES, TINY, step_on
    from tests.devices.recording import CapturingStandIn, HostCounter
    from tests.devices.stand_in import stand_in_device

    world, device, rows = join_world(), CapturingStandIn(), []
    with stand_in_device():
        mixed = Precision(torch.float16, emulated=True)
        stepper, _ = step_on(world, device, TINY, FRAMES, mixed, outer_steps=True, batch_size=1)
        stepper.state.optimizer.updates, stepper.state.loss_scale.value = FIRST_UPDATE, 2.0
        steps = stepper.take([np.array([0, 2])] * STEPS, Requests)
        with Trace(only_on="meta") as trace:
            for _ in range(STEPS):
                with HostCounter(device.runtime) as counter:
                    next(steps)
                rows.append((counter.operations, counter.synchronisations))
    found = {
        "rule": type(stepper.state.optimizer.rule).__name__,
        "names": sorted(trace.names),
        "dtypes": sorted(map(str, trace.dtypes)),
        "graphs": len(device.runtime.graphs),
        "is_launching": device.can_capture,
        "steps": rows,
    }
    Path(f"audit.{world.rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    start_mpi()
    main()
