"""Two hosts exchange integers while the loss scale changes. Run under mpirun."""

import copy
from unittest import mock

import numpy as np
import torch

from mpi_train.launcher import start_mpi


def main():
    from mpi_train.devices.device import Device
    from mpi_train.devices.precision import FULL_PRECISION, Precision
    from mpi_train.parallel.world import World, join_world
    from mpi_train.step.synchronous import Requests
    from tests.devices.real_step import FRAMES, TINY, step_on

    with mock.patch.object(World, "_ranks_of_this_host", lambda own: own.comm.Split(own.rank)):
        world = join_world()
    flags = {"exchange_dtype": "int4", "optimizer": "adam", "kernels": "portable"}
    half, full = (
        step_on(world, Device(), TINY, FRAMES, precision, **flags)[0]
        for precision in (Precision(torch.float16, emulated=True), FULL_PRECISION)
    )

    def norm_after_a_step(stepper):
        """Of the summed gradient, without the loss scale."""
        with mock.patch.object(stepper.capture, "update"):  # which would use the gradient up
            list(stepper.take([np.array([0, 2])], Requests))
        return stepper.exchange.norm() / (stepper is full or stepper.state.loss_scale.value)

    def continued(source, target):
        hosts, _ = source.state.gather(world)
        saved = world.broadcast_tensors(copy.deepcopy(source.state.snapshot(hosts)))
        target.state.restore(saved)
        target.state.restore_host(saved["hosts"], world)
        assert torch.equal(target.state.wire_residual, source.state.wire_residual)
        return norm_after_a_step(target)

    norms = [norm_after_a_step(half)]
    assert half.state.loss_scale.value >= 2**10 and half.state.wire_residual.any()
    norms += [continued(half, full), continued(full, half)]
    half.state.loss_scale.value /= 2**8
    norms.append(norm_after_a_step(half))
    np.testing.assert_allclose(norms, norms[0], rtol=0.1)


if __name__ == "__main__":
    start_mpi()
    main()
