"""CPU, CUDA, Ascend NPU and Gaudi behind one interface."""
