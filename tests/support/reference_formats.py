"""Dequantizers that share no code with Overspill, including those that the `gguf` package lacks."""

import gguf
import numpy as np
import torch

FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
TORCH_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def dequantize(packed, format_name):
    """Convert stored rows to float32 [row, column]."""
    if format_name == "F8_E4M3":
        return torch.from_numpy(packed).view(torch.float8_e4m3fn).float().numpy()
    if format_name == "F4_E2M1":
        return FP4_VALUES[np.stack([packed & 15, packed >> 4], axis=-1)].reshape(*packed.shape[:-1], -1)
    if format_name in ("Q1_0", "Q2_0"):
        blocks = packed.reshape(-1, 18)
        scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        quants = 2 * bits - 1 if format_name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (quants * scales).reshape(len(packed), -1)
    return gguf.dequantize(packed, gguf.GGMLQuantizationType[format_name])


def round_to_format(values, format_name):
    """Return the stored bytes of float `values`, and the float32 values that those represent."""
    rounded = torch.from_numpy(values.astype(np.float32)).to(TORCH_DTYPES[format_name])
    return rounded.view(torch.uint8).numpy(), rounded.float().numpy()


def expand_block_scales(scales, block_shape, shape):
    """Repeat each of `scales` over its block of a matrix of `shape`."""
    block_rows, block_columns = block_shape
    return scales.repeat(block_rows, -2).repeat(block_columns, -1)[..., : shape[-2], : shape[-1]]
