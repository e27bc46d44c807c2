"""Variables that vendors' plugins read once, so they are set before torch is imported."""

import importlib.util
import os

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"


def prepare_environment() -> None:
    """A value that the user has set is kept.

    Ascend's tuning variables are left at the vendor's defaults. TASK_QUEUE_ENABLE=2 makes errors
    unrecoverable, CPU_AFFINITY_CONF=1 overrides the launcher's cores without regard to the card's
    place, and expandable segments need a driver that can reserve addresses.
    """
    has_gaudi = importlib.util.find_spec("habana_frameworks") is not None
    if has_gaudi:
        os.environ.setdefault("PT_HPU_LAZY_MODE", "0")  # the default differs between releases
    if has_gaudi or importlib.util.find_spec("torch_npu"):
        # Otherwise `import torch` itself fails where the vendor's libraries are not on the path.
        os.environ.setdefault(AUTOLOAD, "0")


def import_torch_for_a_caller() -> None:
    """Only Gaudi's mode stays in the environment, since its plugin goes on reading that."""
    was_set = AUTOLOAD in os.environ
    prepare_environment()
    try:
        importlib.import_module("mpi_train.devices.accelerators").load_plugins()
    finally:
        if not was_set:
            os.environ.pop(AUTOLOAD, None)
