"""How a Triton kernel is declared, specialized and launched, and the device functions that every kernel uses."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from overspill.backends.cuda.kernels.dequantize_codegen import WeightLayout, generate_reader

type Grid = tuple[int, ...]

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # The interpreter cannot run inline assembly.


def device_function(function: Callable[..., Any]) -> Any:
    """Declare a function that is inlined into kernels."""
    return triton.jit(function)


def kernel(function: Callable[..., None]) -> Any:
    """Declare a kernel. It is never specialized on an argument's value, so it can be compiled ahead of time."""
    argument_names = [name for name, annotation in function.__annotations__.items() if annotation is tl.int64]
    return triton.jit(function, do_not_specialize=argument_names)


def next_power_of_two(count: int, minimum: int = 1) -> int:
    """Round `count` up to a power of two, as Triton requires of a tile's dimensions, and to at least `minimum`."""
    return max(1 << max(count - 1, 0).bit_length(), minimum)


class CudaKernelSpec(NamedTuple):
    """A kernel with its settings: the values of its `tl.constexpr` parameters. Each spec compiles to one cubin."""

    function: Any
    settings: tuple[tuple[str, Hashable], ...]
    warp_count: int
    stage_count: int  # of software pipelining

    @classmethod
    def from_function(cls, function: Any, *, warp_count: int = 4, stage_count: int = 1, **settings: Hashable) -> Self:
        """Each keyword of `settings` is the name of a parameter of `function`, in lower case."""
        named_settings = tuple((name.upper(), value) for name, value in settings.items())
        return cls(function, named_settings, warp_count, stage_count)

    def get_setting(self, name: str) -> Any:
        return dict(self.settings)[name.upper()]

    def replace_settings(self, **settings: Hashable) -> Self:
        """Return a spec in which these settings, named as for `from_function`, have new values."""
        new_settings = {name.upper(): value for name, value in settings.items()}
        return self._replace(settings=tuple((dict(self.settings) | new_settings).items()))

    def get_constants(self, *, dependent_launch: bool) -> dict[str, Any]:
        """Return the value of each `tl.constexpr` parameter. A `WeightLayout` is replaced by its reader function."""
        constants = {
            name: generate_reader(value) if isinstance(value, WeightLayout) else value for name, value in self.settings
        }
        return constants | {"DEPENDENT_LAUNCH": dependent_launch}


class CudaKernelLaunch(NamedTuple):
    kernel: CudaKernelSpec
    grid: Grid
    arguments: tuple[int, ...]


@device_function
def wait_for_previous_kernel(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """Every kernel must call this before it accesses memory that another kernel writes or reads.

    With programmatic dependent launch (sm_90 and later), a kernel starts while its predecessor is still running, which
    hides the launch latency.
    """
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@device_function
def get_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return address.to(tl.int64).to(tl.pointer_type(DTYPE))


@device_function
def get_aligned_pointer(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast an address that is a multiple of 16, which allows vector accesses.

    It does not call `get_pointer`, because Triton drops a hint on the result of another device function.
    """
    return tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(DTYPE)), 16)


@device_function
def get_float_pointer(address: tl.tensor) -> tl.tensor:
    """Cast the address of a float32 activation buffer or weight vector. All of those are aligned."""
    return get_aligned_pointer(address, tl.float32)
