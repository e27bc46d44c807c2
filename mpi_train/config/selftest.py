"""The options of `selftest`, and the paths that it tries."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mpi_train.config.option import check_values, option

CARDS = ("cuda", "npu")
ALL_KINDS = (*CARDS, "hpu", "cpu")


class TriedPath(NamedTuple):
    flags: dict[str, Any]  # of `train`
    kinds: tuple[str, ...] = ALL_KINDS  # of device
    time_weight: int = 1  # more for those that compile
    is_ours: bool = True


PLAIN = {"enable_op_fusion": False, "graph_capture": False, "use_amp": False}
# In the order in which they run, since the last ones may find the time used up.
PATHS = {
    "plain": TriedPath(PLAIN),
    "portable+graphs": TriedPath({"kernels": "portable", "graph_capture": True}, CARDS),
    "stock": TriedPath(PLAIN, is_ours=False),
    # With the kernels that `auto` takes: on a card, Triton's.
    "fused+graphs": TriedPath({"graph_capture": True}, CARDS, time_weight=3),
    "fused": TriedPath({"graph_capture": False}),
    "portable": TriedPath({"kernels": "portable", "graph_capture": False}),
    "torch.compile": TriedPath(PLAIN, time_weight=4, is_ours=False),
}


@dataclass(frozen=True, kw_only=True)
class SelftestConfig:
    """Check and time every path on this device, and write one file to send us."""

    device: str = option("auto", "Where to run.", choices=("auto", "npu", "cuda", "hpu", "cpu"))
    paths: tuple[str, ...] = option(
        (), f"Any of {', '.join(PATHS)}. Default: all that suit the device.", choices=tuple(PATHS)
    )
    max_time: float = option(450.0, "For all paths together.", duration=True, above=0)
    units: int = option(128, "The model's width.", at_least=1, at_most=1024)
    num_blocks: int = option(3, "The model's depth.", at_least=1, at_most=16)
    water_atoms: int | None = option(
        None, "Atoms per water cell. Default: 192, or 24 on a CPU.", at_least=24, at_most=3000
    )
    output: str = option("mpi_train_selftest.txt", "The report.", path="output_file")

    def __post_init__(self) -> None:
        check_values(self)
