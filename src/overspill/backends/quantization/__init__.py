"""Weight formats. Each has one function that unpacks a block, from which both back ends generate their kernels.

| Module | Contents |
|---|---|
| `registry` | The table of supported formats |
| `unpack_primitives` | The interfaces and bit operations that an unpack function is written in |
| `ggml_types` | Unpack functions for the float, legacy (Q1_0 to Q8_0), ternary and K-quant formats |
| `codebooks` | Unpack functions for the I-quant and FP4 formats |
| `block_scales` | Scales that are a separate tensor, which any format may have |
| `host_dequantizer` | Runs an unpack function in NumPy, for weights that are converted when they load |
"""
