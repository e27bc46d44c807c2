"""Summing a flat tensor over ranks, beginning while the rest of it is still being computed."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.parallel.allreduce import HostAllreduce, Piece
from mpi_train.parallel.codecs import Vector, codec_for
from mpi_train.parallel.group import MPI
from mpi_train.parallel.world import World, is_fault_tolerant, library_name

DEVICE_BUFFERS_VARIABLE = "MPI_TRAIN_DEVICE_BUFFERS"  # by which launch/ucx_cuda.sh asks for them


class ExchangeOptions(NamedTuple):
    on_device: bool = False
    dtype: str = "fp32"  # on the link
    residual: Vector | None = None  # see HostAllreduce
    across_hosts: bool = True  # otherwise each host sums its own ranks' tensors
    buckets: Sequence[slice] = ()  # cover the tensor, in the order in which they become final
    owned: Sequence[Piece] = ()  # by rank; each then needs only its own piece of the sum


class Exchange:
    """All ranks call `finish` once a sum. Before it, each may hand over buckets as it gets them."""

    def __init__(
        self, world: World, device: Device, values: Tensor, options: ExchangeOptions
    ) -> None:
        self.device, self.values, self.options = device, values, options
        crosses_hosts = options.across_hosts and world.host_count > 1
        self.group = world if options.across_hosts else world.host
        # Communicators of its own, since another thread may use them beside the main one.
        host = world.split(world.host_of_rank[world.rank])
        leaders = world.split(world.host.is_root) if crosses_hosts else None
        dtype = np.dtype(f"f{values.element_size()}")
        codec = codec_for(options.dtype if crosses_hosts else "fp32", dtype)
        by_host = _by_host(options.owned, world) if options.owned and crosses_hosts else []
        self.allreduce = HostAllreduce(host, leaders, codec, options.residual, by_host)

        wanted = crosses_hosts and len(options.buckets) > 1 and not options.on_device
        self.overlaps = not world.any(not (wanted and _allows_threads()))
        self.allreduce.sleeps = self.overlaps and world.any(not device.is_accelerator)
        self._sender = device.worker("exchange")
        self._sent: list[Future[None]] = []

        self._staged = values
        is_staged = self.overlaps or (device.is_accelerator and not options.on_device)
        if is_staged and self.group.size > 1:
            self._staged = device.host_tensor(np.zeros(len(values), dtype))

    def hand_over(self, buckets: int) -> None:
        """This rank's values are final in the first `buckets` buckets."""
        if self.overlaps:
            for span in self.options.buckets[len(self._sent) : buckets]:
                self._staged[span].copy_(self.values[span], non_blocking=True)
                self._sent.append(self._sender.submit(self._sum, span, self.device.fence()))

    def finish(self) -> None:
        """Leaves the sum in `values`. Collective."""
        if self.group.size == 1:
            return
        if self.options.on_device:
            self.device.synchronize()  # mpi4py knows nothing of streams
            with self.group.communicating() as comm:
                return comm.Allreduce(MPI.IN_PLACE, self.values)
        if self.overlaps:
            self.hand_over(len(self.options.buckets))
            sent, self._sent = self._sent, []
            for bucket in sent:
                bucket.result()
        else:
            if self._staged is not self.values:
                self._staged.copy_(self.values)
            self.allreduce.sum(self._staged.numpy())
        if self._staged is not self.values:
            self.values.copy_(self._staged, non_blocking=True)

    def share(self, own: Tensor) -> None:
        """Fills `values` with every rank's `own` piece. Collective."""
        self.allreduce.share(
            self.group, own.cpu().numpy(), self._staged.numpy(), self.options.owned
        )
        if self._staged is not self.values:
            self.values.copy_(self._staged, non_blocking=True)

    def abandon(self) -> None:
        """Ends a sum that will not be used, since other ranks may have begun it. Collective."""
        if self.overlaps:
            self.finish()

    def norm(self) -> float | None:
        """Of the sum, where the host has it. NumPy adds in the same order on every processor."""
        if self._staged.device.type != "cpu":
            return None
        return float(np.sqrt(np.square(self._staged.numpy()).sum()))

    def _sum(self, span: slice, wait_for_copy: Callable[[], None]) -> None:
        wait_for_copy()
        self.allreduce.sum(self._staged.numpy(), span)


def _by_host(owned: Sequence[Piece], world: World) -> list[Piece]:
    pieces = [list[slice]() for _ in range(world.host_count)]
    for host, piece in zip(world.host_of_rank, owned, strict=True):
        pieces[host] += piece
    return list(pieces)


def _allows_threads() -> bool:
    # A rank that dies must find the others in one place from which they can regroup.
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE and not is_fault_tolerant()


def uses_device_buffers(world: World, device: Device, asked: str, rounding: str | None) -> bool:
    """Whether MPI gets the device's memory, which crashes one that cannot read it. Collective.

    `rounding` is the flag, if any, by which values may be rounded for the link.
    """
    findings = world.all_gather((_obstacle(device), device.is_accelerator))
    obstacles = [f"{world.name_of(rank)} {why}" for rank, (why, _) in enumerate(findings) if why]
    if rounding:
        obstacles.append(f"{rounding} rounds on the host")
    if asked == "device" and obstacles:
        raise InputError(f"--mpi_buffers device cannot work: {obstacles[0]}. Use auto or host.")
    if asked == "host":
        obstacles.insert(0, "--mpi_buffers host asks for it")
    if asked == "auto" and world.any(not os.environ.get(DEVICE_BUFFERS_VARIABLE)):
        # They give up the sum within each host and the overlap, and most MPIs stage them anyway.
        obstacles.append("neither launch/ucx_cuda.sh nor --mpi_buffers asks for device memory")
    if world.size > 1:
        staging = "pinned host" if any(has_card for _, has_card in findings) else "host"
        logger.info(
            f"MPI is given {staging} memory, because {obstacles[0]}"
            if obstacles
            else "MPI is given device memory, because it is CUDA-aware on every rank"
        )
    return not obstacles


def _obstacle(device: Device) -> str | None:
    if not device.is_accelerator:
        return "runs on the CPU"
    if device.kind != "cuda":
        return f"runs on an {device.kind}, whose memory no MPI is known to read"
    if not is_cuda_aware():
        return f"has an MPI without CUDA support ({library_name()})"
    # Open MPI 4 tells only how it was built, and conda-forge's ships with that support turned off.
    is_turned_on = os.environ.get("OMPI_MCA_opal_cuda_support", "").lower() in ("1", "true")  # noqa: SIM112
    if library_name().startswith("Open MPI 4.") and not is_turned_on:
        return "has Open MPI 4 without OMPI_MCA_opal_cuda_support=true"
    return None


def is_cuda_aware() -> bool:
    query = getattr(ctypes.CDLL(MPI.__file__), "MPIX_Query_cuda_support", None)
    return query is not None and bool(query())
