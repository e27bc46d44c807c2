"""What a link costs a step, and which options would make it cost less."""

import math
from typing import NamedTuple

# Of the time in which a rank computes its last pass, the part that the exchange can use. About
# a fifth is left when the first gradients are final, and on a CPU the two share the cores.
OVERLAP_WINDOW = 0.12
TOLERABLE_LINK_PART = 0.1  # of the compute
# Below what would seem to matter, as each exchange also makes hosts wait for the slowest.
BURDENSOME_LINK_PART = 0.15
SHORTEST_ADVISED_SYNC, LONGEST_ADVISED_SYNC = 4, 32  # meeting more often gains no accuracy


class Link(NamedTuple):
    latency: float  # seconds, one way
    bandwidth: float  # bytes a second that a host sends while it receives as many

    def exchange_seconds(self, size: float, hosts: int) -> float:
        """For a sum of `size` bytes: each host sends all but its own piece, and then the sums."""
        if hosts == 1:
            return 0.0
        messages = 2 + math.ceil(math.log2(hosts))  # the two transfers and the ranks' reports
        return 2 * size * (hosts - 1) / hosts / self.bandwidth + messages * self.latency


def step_seconds(
    compute: float, exchange: float, sync_every: int, buckets: int, last_pass: float
) -> float:
    """`compute` is the slowest rank's, with its `last_pass`. The last bucket is never hidden."""
    if sync_every > 1:
        return compute + exchange / sync_every
    return compute + exchange - min(OVERLAP_WINDOW * last_pass, exchange * (1 - 1 / buckets))


def slow_link_flags(compute: float, exchange: float, is_bf16: bool, sync_every: int) -> list[str]:
    """Those to add, given a step's seconds with the present ones."""
    if exchange <= BURDENSOME_LINK_PART * compute:
        return []
    with_bf16 = exchange if is_bf16 else exchange / 2
    flags = [] if is_bf16 else ["--exchange_dtype bf16"]
    if with_bf16 > TOLERABLE_LINK_PART * compute:
        needed = sync_every * with_bf16 / (TOLERABLE_LINK_PART * compute)
        steps = 2 ** math.ceil(math.log2(max(needed, SHORTEST_ADVISED_SYNC)))
        steps = min(steps, LONGEST_ADVISED_SYNC)
        flags += [f"--sync_every {steps}"] * (steps > sync_every)
    return flags


def slow_link_advice(compute: float, exchange: float, is_bf16: bool, sync_every: int) -> str | None:
    """What to try, if the link is a burden."""
    if exchange <= BURDENSOME_LINK_PART * compute:
        return None
    flags = slow_link_flags(compute, exchange, is_bf16, sync_every)
    return " ".join(flags) + ", or a larger --batch_size" if flags else "a larger --batch_size"
