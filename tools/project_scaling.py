"""Prints the projection in docs/benchmarks/scaling.md, from the cost model that `check` uses."""

from mpi_train.data.cuts import EXCHANGE_EDGES
from mpi_train.data.shards import CPU_PASS_EDGES
from mpi_train.parallel.link_model import Link, LinkSettings, step_seconds

WEIGHTS, BLOCKS = 890_034, 3
# Measured on silicon, on one Zen 5 core.
BATCH_EDGES, EDGE_SECONDS, UPDATE_SECONDS = 7000, 21e-6, 0.015
EPOCHS = {1: 10, 4: 13, 8: 24}  # to one error, by the batch over the default; measured
LATENCY_SECONDS = {1: 100e-6, 10: 30e-6}  # by Gbit/s; assumed
PAYLOAD_PART = 0.9
HOSTS = (4, 8, 16, 32, 64)


def seconds_to_the_error(gigabits: int, hosts: int, growth: int) -> float:
    """Per default batch in the data. No credit is taken for dividing the optimizer's work."""
    link = Link(LATENCY_SECONDS[gigabits], PAYLOAD_PART * gigabits * 1e9 / 8)
    edges = BATCH_EDGES * growth / hosts + CPU_PASS_EDGES + EXCHANGE_EDGES * (hosts > 1)
    gradient = EDGE_SECONDS * edges
    exchange = link.exchange_seconds(LinkSettings("bf16").size(WEIGHTS), hosts)
    step = step_seconds(gradient + UPDATE_SECONDS, exchange, 1, BLOCKS, gradient)
    return EPOCHS[growth] * step / growth


def gain(gigabits: int, hosts: int) -> str:
    seconds, growth = min((seconds_to_the_error(gigabits, hosts, own), own) for own in EPOCHS)
    return f"{seconds_to_the_error(gigabits, 1, 1) / seconds:.1f} ({growth}×)"


if __name__ == "__main__":
    print("| Link |", " | ".join(f"{hosts} hosts" for hosts in HOSTS), "|")
    print("|---" * (1 + len(HOSTS)) + "|")
    for gigabits in LATENCY_SECONDS:
        print(f"| {gigabits} Gbit/s |", " | ".join(gain(gigabits, hosts) for hosts in HOSTS), "|")
