"""Compiles a kernel to a cubin with Triton. It needs no GPU, no PyTorch and no C compiler."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec

WARP_SIZE = 32
_MIN_DEPENDENT_LAUNCH_CAPABILITY = 90
_MAX_THREAD_REGISTERS = 255
_MAX_PROGRAM_REGISTERS = 65536


class CompiledKernel(NamedTuple):
    name: str
    cubin: bytes
    shared_bytes: int
    parameter_count: int  # the kernel's arguments, and then Triton's scratch pointers, which are passed as null
    dependent_launch: bool  # It was compiled for programmatic dependent launch.


def get_compile_options(kernel: CudaKernelSpec) -> dict[str, Any]:
    # `enable_fp_fusion` is explicit because its default depends on Triton's version.
    return {"num_warps": kernel.warp_count, "num_stages": kernel.stage_count, "enable_fp_fusion": True}


def get_compiler_id(capability: int) -> str:
    """Identify everything besides a kernel that determines its cubin, as Triton's own cache key does.

    That is the versions of Triton and ptxas, libdevice, and environment variables such as `PTXAS_OPTIONS`.
    """
    backend = make_backend(GPUTarget("cuda", capability, WARP_SIZE))
    options_digest = backend.parse_options({"enable_fp_fusion": True}).hash()
    environment = sorted(get_cache_invalidating_env_vars().items())
    return repr((triton.__version__, backend.hash(), options_digest, environment))


def dump_cubin(cubin: bytes, option: str) -> str:
    """Return the output of the `cuobjdump` that Triton includes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def get_stack_bytes(cubin: bytes) -> int:
    """Return each thread's stack, which is 0 unless registers spill. The driver reserves it outside any budget."""
    return int(re.findall(r"STACK:(\d+)", dump_cubin(cubin, "-res-usage"))[0])


def compile_kernel(kernel: CudaKernelSpec, capability: int) -> CompiledKernel:
    """Compile for a compute capability, such as 86 for sm_86. Triton caches the result on disk."""
    dependent_launch = capability >= _MIN_DEPENDENT_LAUNCH_CAPABILITY
    constants = kernel.get_constants(dependent_launch=dependent_launch)
    signature = {name: "constexpr" if name in constants else "i64" for name in kernel.function.arg_names}
    source = ASTSource(kernel.function, signature, constants)
    target = GPUTarget("cuda", capability, WARP_SIZE)
    compiled = triton.compile(source, target, get_compile_options(kernel))
    if get_stack_bytes(compiled.asm["cubin"]):  # Without an explicit limit, ptxas accepts a few spills for occupancy.
        max_registers = min(_MAX_THREAD_REGISTERS, _MAX_PROGRAM_REGISTERS // (WARP_SIZE * kernel.warp_count))
        compiled = triton.compile(source, target, get_compile_options(kernel) | {"maxnreg": max_registers})
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise RuntimeError(f"the kernel {metadata.name} needs Triton's scratch memory, which is not allocated")
    parameter_names = set(re.findall(rf"\b{metadata.name}_param_\d+", compiled.asm["ptx"]))
    return CompiledKernel(metadata.name, compiled.asm["cubin"], metadata.shared, len(parameter_names), dependent_launch)
