"""MatterSim's own fine-tuning script as one process, with the allocator settings that suit it best.

python -m tools.accuracy.stock_script [its flags]
"""

import os
import runpy
import sys
from unittest.mock import Mock

from mpi_train.devices.allocator import keeping_freed_memory

if __name__ == "__main__":
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update(alone, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    # The Materials Project's client, which the script imports and never uses.
    sys.modules.update(dict.fromkeys(("mp_api", "mp_api.client"), Mock()))
    with keeping_freed_memory():
        runpy.run_module("mattersim.training.finetune_mattersim", run_name="__main__")
