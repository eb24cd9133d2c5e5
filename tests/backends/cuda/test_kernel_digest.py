"""The digest of Triton kernels follows what they compute, not how they are written."""

import importlib.util
import itertools

import pytest
import triton.language as tl

from overspill.backends.cuda import tiling
from overspill.backends.cuda.kernel_digest import hash_kernels
from overspill.backends.cuda.kernels.dequantize_codegen import WeightLayout
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec

KERNEL_SOURCE = '''
import triton.language as tl
from overspill.backends.cuda.kernels.kernel_spec import device_function, get_float_pointer, kernel

EPSILON = tl.constexpr(0.5)

@device_function
def normalize(left, right):
    """A docstring."""
    return tl.maximum(left - right, EPSILON)

@kernel
def update(address: tl.int64, FACTOR: tl.constexpr, DEPENDENT_LAUNCH: tl.constexpr):
    value = tl.load(get_float_pointer(address))  # A comment.
    tl.store(get_float_pointer(address), normalize(value, 1.0) * FACTOR)
'''


@pytest.fixture
def hash_source(tmp_path):
    module_numbers = itertools.count()

    def hash_only_kernel(source, factor=2.0, warp_count=4):
        path = tmp_path / f"kernel_{next(module_numbers)}.py"
        path.write_text(source)
        module_spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(module_spec)
        module_spec.loader.exec_module(module)
        function = list(vars(module).values())[-1]
        settings = {function.arg_names[1]: factor}
        return hash_kernels([CudaKernelSpec.from_function(function, warp_count=warp_count, **settings)])

    return hash_only_kernel


def test_digest_ignores_names_comments_and_docstrings(hash_source):
    source = KERNEL_SOURCE.replace('"""A docstring."""', "# Now a comment.").replace("  # A comment.", "\n")
    for name in ("EPSILON", "normalize", "left", "update", "address", "FACTOR", "value"):
        source = source.replace(name, name * 2)
    assert hash_source(source) == hash_source(KERNEL_SOURCE)


@pytest.mark.parametrize(
    ("old_text", "new_text"),
    [("0.5", "0.25"), ("1.0", "1"), ("tl.maximum", "tl.minimum"), ("left - right", "right - left"), (" * ", " / ")],
)
def test_digest_depends_on_constants_and_operations(hash_source, old_text, new_text):
    assert hash_source(KERNEL_SOURCE.replace(old_text, new_text)) != hash_source(KERNEL_SOURCE)


def test_digest_depends_on_settings_and_compile_options(hash_source):
    changes = {}, {"factor": 3.0}, {"factor": tl.constexpr("silu")}, {"warp_count": 8}
    assert len({hash_source(KERNEL_SOURCE, **change) for change in changes}) == len(changes)


def test_digest_depends_on_generated_reader():
    """These formats have the same settings but for their readers."""
    digests = set()
    for format_name in ("Q4_0", "Q4_1"):
        matrix = tiling.MatrixOperand(WeightLayout.from_format(format_name, 64), 64, 0)
        kernel, _ = tiling.build_matvec_kernel([matrix], 1, 0)
        digests.add(hash_kernels([kernel]))
    assert len(digests) == 2


def test_unhashable_global_raises_error(hash_source):
    with pytest.raises(TypeError, match="cannot be hashed"):
        hash_source(KERNEL_SOURCE.replace("tl.constexpr(0.5)", "[0.5]"))
