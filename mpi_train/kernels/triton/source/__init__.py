"""The kernels. Only these modules import Triton, and they keep to the language of its release 3.2.

A program owns WIDTH columns, and walks down the edges in tiles of ROWS rows. Arithmetic is in
float32, whatever the storage. An argument that is None leaves its part out of the compiled kernel.

In the notation of `tape.py`, `d_x` is the tangent dx. A forward kernel that is given tangents does
the tangent sweep, and a backward kernel that is given tangents does the reverse sweep.

Ascend's compiler drops the mask of an indexed atomic addition. So no indexed access has a mask:
beyond the last edge, the index is 0 and the values are 0.
"""
