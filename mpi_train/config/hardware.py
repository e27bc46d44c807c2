"""Options that choose where and how a model is evaluated."""

from dataclasses import dataclass

from mpi_train.config.option import option


@dataclass(frozen=True, kw_only=True)
class HardwareOptions:
    """Device"""

    device: str = option(
        "auto",
        "A rank takes the card `local rank % visible cards`.",
        choices=("auto", "npu", "cuda", "hpu", "cpu"),
        changes_result=False,
    )
    dtype: str = option("float32", "Precision of the model.", choices=("float32", "float64"))
    micro_batch_edges: int | None = option(
        None,
        "Edges per micro-batch, which bounds the memory. Default: a fixed number on CPUs, and from "
        "the free memory on accelerators.",
        at_least=1,
        changes_result=False,
    )
    enable_op_fusion: bool | None = option(
        None, "Use the fused kernels. Default: on.", changes_result=False
    )
