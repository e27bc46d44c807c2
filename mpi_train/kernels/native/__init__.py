"""The per-edge steps in C++, compiled on first use for the processor that runs them."""
