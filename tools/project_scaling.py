"""Prints the projection in docs/benchmarks/scaling.md, from the cost model that `check` uses."""

from mpi_train.parallel.link_model import Link, LinkSettings, step_seconds

WEIGHTS = 890_034
BLOCKS = 3
COMPUTE_SECONDS = 0.05  # a host's, a step; assumed
LATENCY_SECONDS = {1: 100e-6, 10: 30e-6, 100: 5e-6}  # by Gbit/s; assumed
PAYLOAD_PART = 0.9
OPTIONS = (LinkSettings(), LinkSettings("bf16"), LinkSettings("int8"), LinkSettings("int8", 8))


def efficiency(gigabits: int, hosts: int, settings: LinkSettings) -> float:
    link = Link(LATENCY_SECONDS[gigabits], PAYLOAD_PART * gigabits * 1e9 / 8)
    exchange = link.exchange_seconds(settings.size(WEIGHTS), hosts)
    step = step_seconds(COMPUTE_SECONDS, exchange, settings.sync_every, BLOCKS, COMPUTE_SECONDS)
    return COMPUTE_SECONDS / step


if __name__ == "__main__":
    print("| Link | Options | 4 hosts | 16 hosts | 64 hosts |\n|---|---|---|---|---|")
    for gigabits in LATENCY_SECONDS:
        for settings in OPTIONS:
            name = " ".join(settings.flags_beyond(LinkSettings())) or "none"
            cells = (f"{efficiency(gigabits, hosts, settings):.0%}" for hosts in (4, 16, 64))
            print(f"| {gigabits} Gbit/s | {name} | {' | '.join(cells)} |")
