"""Triton kernels.

Conventions:

- A lower-case parameter is a 64-bit integer: a count, or an address that the kernel casts to a pointer. An upper-case
  one is a compile-time setting of the `CudaKernelSpec`.
- Activations are float32 [token, width], with each row padded to a multiple of `ROW_ALIGNMENT` values. A `ROW_STRIDE`
  is the number of values from one row to the next.
- Tile sizes are powers of two, so loads and stores are masked to the real sizes.
- Triton's interpreter cannot broadcast the result of comparing two scalars, so one side is first made a tensor, with
  `+ 0 * tensor`.
"""
