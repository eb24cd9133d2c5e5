"""Hashes what Triton kernels compute, for the numerics id.

A cubin contains symbol names and line numbers, and the interpreter has no cubin, so the digest is taken from the syntax
trees that Triton compiles. Comments and docstrings are dropped, a local is replaced by its index, and a global by its
value: a constant, or the digest of another device function.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from types import ModuleType
from typing import Any, override

import triton.language as tl

from overspill.backends.cuda.compiler import get_compile_options
from overspill.backends.cuda.kernels.dequantize_codegen import get_all_grids
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec


def hash_kernels(kernels: Iterable[CudaKernelSpec]) -> str:
    """Return a hex digest of the kernels' code, settings and compile options, whatever their names and order."""
    digest = hashlib.sha256(get_all_grids().tobytes())
    for description in sorted(map(_describe_kernel, kernels)):
        digest.update(description.encode())
    return digest.hexdigest()


def _describe_kernel(kernel: CudaKernelSpec) -> str:
    constants = kernel.get_constants(dependent_launch=False)
    settings = [_describe_value(constants.get(name)) for name in kernel.function.arg_names]
    return repr((_describe_value(kernel.function), settings, get_compile_options(kernel)))


def _describe_value(value: Any) -> str:
    """Describe a setting, or a global that a kernel refers to. Raise `TypeError` rather than ignore an unknown one."""
    if isinstance(value, tl.constexpr):
        return _describe_value(value.value)
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    is_module = isinstance(value, ModuleType)
    module_name = value.__name__ if is_module else getattr(getattr(value, "fn", value), "__module__", "")
    if module_name.partition(".")[0] == "triton":  # Triton's version is part of the device's numerics id.
        return module_name if is_module else f"{module_name}.{value.__name__}"
    if not is_module and hasattr(value, "fn"):
        return _hash_function(value.fn)
    raise TypeError(f"a kernel uses {value!r}, which cannot be hashed: use a tl.constexpr or a device function")


@cache
def _hash_function(function: Callable[..., Any]) -> str:
    definition = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    body = definition.body[1:] if ast.get_docstring(definition) else definition.body
    normalizer = _NameNormalizer(function)
    nodes = [ast.dump(normalizer.visit(node)) for node in (definition.args, *body)]
    return hashlib.sha256(repr(nodes).encode()).hexdigest()


class _NameNormalizer(ast.NodeTransformer):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._local_names = function.__code__.co_varnames  # the parameters, then the rest in order of first use
        self._globals = function.__globals__

    @override
    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.arg = self._normalize_name(node.arg)
        return self.generic_visit(node)

    @override
    def visit_Name(self, node: ast.Name) -> ast.AST:
        node.id = self._normalize_name(node.id)
        return node

    def _normalize_name(self, name: str) -> str:
        if name in self._local_names:
            return f"local {self._local_names.index(name)}"
        if name in self._globals:
            return f"global {_describe_value(self._globals[name])}"
        return name  # a builtin
