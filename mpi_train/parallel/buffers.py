"""Whether MPI is given the device's memory, or a copy on the host."""

import ctypes
import os

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.parallel.library import MPI
from mpi_train.parallel.world import World, library_name

DEVICE_BUFFERS_VARIABLE = "MPI_TRAIN_DEVICE_BUFFERS"  # by which launch/ucx_cuda.sh asks for them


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
