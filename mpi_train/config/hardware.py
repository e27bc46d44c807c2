"""Options that choose where and how a model is evaluated."""

from dataclasses import dataclass

from mpi_train.config.option import option, setting
from mpi_train.errors import InputError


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
    graph_capture: bool = option(
        True,
        "On CUDA and Ascend, run small passes as captured graphs, if they pass a check.",
        changes_result=False,
    )
    enable_op_fusion: bool | None = option(
        None, "Use the fused kernels. Default: on.", changes_result=False
    )
    kernels: str = option(
        "auto",
        "Which fused kernels: portable ones, native ones in C++ for CPUs, or Triton's for CUDA "
        "and Ascend. `auto` takes the fastest that pass a check.",
        choices=("auto", "portable", "native", "triton"),
        changes_result=False,
    )

    @property
    def backend(self) -> str:
        """`kernels`, or `plain` without fusion."""
        return "plain" if self.enable_op_fusion is False else self.kernels

    def check_kernels(self) -> None:
        if self.enable_op_fusion is False and self.kernels != "auto":
            raise InputError(
                f"{setting('kernels', self.kernels)} contradicts "
                f"{setting('enable_op_fusion', False)}. Leave one out."
            )
