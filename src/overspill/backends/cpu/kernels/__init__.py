"""CPU kernels: Python functions that emit LLVM IR. `jit/kernel_spec.py` describes how one is declared and called.

Conventions:

- A positional argument is a 64-bit integer: a count, or the address of an array. Addresses, strides and pitches are in
  bytes, so `x + 4 * i` is the address of element `i` of a float32 or int32 array.
- Activations are float32 [token, width]. Each row is padded with zeros to a multiple of `ROW_ALIGNMENT` values.
- A result never depends on the number of tokens or threads, or on the tile sizes. Each module states the order of
  arithmetic that guarantees this.
- Python statements emit instructions in the order in which they run, and that order is tuned. Any change to the emitted
  IR also changes the numerics id (`backends/numerics.py`), and so discards persisted KV.
"""
