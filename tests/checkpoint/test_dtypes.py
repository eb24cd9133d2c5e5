"""Conversions between float32 and the stored float formats."""

import numpy as np
import pytest
import torch

from overspill.checkpoint.dtypes import convert_from_float32, convert_to_float32


@pytest.mark.parametrize(("format_name", "torch_dtype"), [("BF16", torch.bfloat16), ("F16", torch.float16)])
def test_rounding_matches_pytorch(format_name, torch_dtype):
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    values.view(np.uint32)[:] &= 0xFFFFF000  # With few mantissa bits, many values are exact ties.
    stored = memoryview(bytearray(2 * len(values)))
    rounded_values = np.empty_like(values)
    assert convert_from_float32(values, format_name, stored)
    convert_to_float32(stored, format_name, rounded_values)
    np.testing.assert_array_equal(rounded_values, torch.from_numpy(values).to(torch_dtype).float())


@pytest.mark.parametrize("format_name", ["BF16", "F16"])
@pytest.mark.parametrize("value", [3.4e38, np.inf, np.nan])
def test_value_that_is_not_finite_after_rounding_is_rejected(format_name, value):
    assert not convert_from_float32(np.array([value], np.float32), format_name, memoryview(bytearray(2)))


@pytest.mark.parametrize("format_name", ["BF16", "F16"])
def test_stochastic_rounding_accumulates_updates_below_the_precision(format_name):
    values = np.ones(10_000, np.float32)
    stored = memoryview(bytearray(2 * len(values)))
    for seed in range(100):
        assert convert_from_float32(values - np.float32(1e-4), format_name, stored, np.random.default_rng(seed))
        convert_to_float32(stored, format_name, values)
    assert values.mean() == pytest.approx(0.99, abs=3e-4)
