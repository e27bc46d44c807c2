"""Run by `test_slow_links.py` on three ranks: bf16 sums, with their rounding carried forward."""

import numpy as np
from mpi4py import MPI

from mpi_train.parallel.allreduce import HostAllreduce
from mpi_train.parallel.group import Group

world = Group(MPI.COMM_WORLD)
parts = np.random.RandomState(0).normal(size=(world.size, 1001)).astype(np.float32)
exact, repeats = parts.sum(axis=0, dtype=np.float64), 200
wire = HostAllreduce(Group(MPI.COMM_SELF), world, residual=np.zeros(1001, np.float32))

sums = []
for _ in range(repeats):
    values = parts[world.rank].copy()
    wire.sum(values, slice(0, 400))
    wire.sum(values, slice(400, None))
    wire.commit()
    sums.append(values)

one_error = np.abs(sums[0] - exact).max()
assert 1e-3 < one_error < 0.05, "one sum is as good as bf16, and no better"
assert np.abs(np.mean(sums, axis=0, dtype=np.float64) - exact).max() < 3 * one_error / repeats
assert all((other == sums[-1]).all() for other in world.all_gather(sums[-1]))
print("carried forward")
