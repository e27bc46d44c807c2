"""GPUMD's neuroevolution potential, NEP4. docs/dev/nep.md has the method."""
