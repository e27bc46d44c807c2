"""Variables that vendors' plugins read once, so they are set before torch is imported."""

import importlib.util
import os


def prepare_environment() -> None:
    """A value that the user has set is kept."""
    defaults = {}
    if importlib.util.find_spec("torch_npu"):
        defaults["TASK_QUEUE_ENABLE"] = "2"  # launch operators from a second thread
        defaults["CPU_AFFINITY_CONF"] = "1"  # stay on the cores near the card
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # torch_npu refuses both together
            defaults["PYTORCH_NPU_ALLOC_CONF"] = "expandable_segments:True"  # batch sizes vary
    if importlib.util.find_spec("habana_frameworks"):
        defaults["PT_HPU_LAZY_MODE"] = "0"  # the default differs between releases
    if defaults:
        # Otherwise `import torch` itself fails where the vendor's libraries are not on the path.
        defaults["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
