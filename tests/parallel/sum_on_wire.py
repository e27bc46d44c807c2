"""Run by `test_slow_links.py` on three ranks: rounded sums, with their rounding carried forward."""

import numpy as np
from mpi4py import MPI

from mpi_train.parallel.allreduce import HostAllreduce
from mpi_train.parallel.codecs import codec_for
from mpi_train.parallel.group import Group

world = Group(MPI.COMM_WORLD)
parts = np.random.RandomState(0).normal(size=(world.size, 1001)).astype(np.float32)
exact, repeats = parts.sum(axis=0, dtype=np.float64), 200
OWNED = [[slice(0, 300), slice(700, 1001)], [slice(300, 400)], [slice(400, 700)]]


def sums_with(dtype, owned=()):
    codec, residual = codec_for(dtype, parts.dtype), np.zeros(1001, np.float32)
    allreduce, sums = HostAllreduce(Group(MPI.COMM_SELF), world, codec, residual, owned), []
    for repeat in range(repeats):
        if repeat == 7:  # a step that is skipped
            allreduce.sum(np.full(1001, np.nan, np.float32))
        values = parts[world.rank].copy()
        allreduce.sum(values, slice(0, 400))
        allreduce.sum(values, slice(400, None))
        allreduce.commit()
        sums.append(values)
    return np.array(sums, np.float64)


for dtype, rounding in (("bf16", 0.02), ("int8", 0.04), ("int4", 0.8)):
    sums = sums_with(dtype)
    one_error = np.abs(sums[0] - exact).max()
    assert rounding / 3 < one_error < 2 * rounding, f"one sum in {dtype} is off by {one_error}"
    assert np.abs(sums.mean(axis=0) - exact).max() < 3 * one_error / repeats
    assert all((other == sums[-1]).all() for other in world.all_gather(sums[-1]))

errors = sums_with("bf16", OWNED).mean(axis=0) - exact
assert max(np.abs(errors[span]).max() for span in OWNED[world.rank]) < 0.05 / repeats
print("carried forward")
