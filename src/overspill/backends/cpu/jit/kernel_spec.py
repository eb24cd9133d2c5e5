"""How a CPU kernel is declared, specialized and called.

A kernel is a Python function `kernel(task, *arguments, **settings)` that emits LLVM IR through `task`, a
`TaskBuilder`. Its positional parameters are 64-bit run-time arguments, and its keyword-only parameters (its settings)
are compile-time constants. The compiled function has the C signature

    int64_t kernel(const int64_t *arguments, int64_t task_index, void *thread_scratch);

and is called once for each task of a launch.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from overspill.backends.cpu.jit.ir_builder import I64, FunctionBuilder, Value
from overspill.backends.cpu.jit.isa import Isa

type Setting = int | float | str | bool | tuple[Setting, ...]  # A tuple reaches the kernel as a list, through JSON.


class TaskBuilder(FunctionBuilder):
    """Builds the code of one task of a kernel. The tasks of a launch may run in any order, on any thread."""

    def __init__(self, module: Any, symbol: str, isa: Isa) -> None:
        super().__init__(module, symbol, 3)
        self.isa = isa
        self.arguments_address: Value = self.arguments[0]
        self.task_index: Value = self.arguments[1]
        self.scratch: Value = self.arguments[2]  # the address of the running thread's private scratch memory

    def get_task_range(self, item_count: Value, items_per_task: Value) -> tuple[Value, Value]:
        """Return the start and the stop of this task's part of `range(item_count)`."""
        start = self.task_index * items_per_task
        stop = (self.task_index * items_per_task + items_per_task).min(item_count)
        return start, stop


class CpuKernelSpec(NamedTuple):
    """A kernel function with fixed settings. It refers to the function by name, so it can be sent to the compiler."""

    module: str
    name: str
    settings: tuple[tuple[str, Setting], ...]

    @classmethod
    def from_function(cls, function: Callable[..., Value | None], **settings: Setting) -> Self:
        return cls(function.__module__, function.__name__, tuple(settings.items()))

    def emit_function(self, module: Any, symbol: str, isa: Isa) -> None:
        """Add the kernel to the LLVM `module`, as a function named `symbol`."""
        function = getattr(importlib.import_module(self.module), self.name)
        task = TaskBuilder(module, symbol, isa)
        argument_count = len(inspect.getfullargspec(function).args) - 1
        arguments = [(task.arguments_address + 8 * index).load(I64) for index in range(argument_count)]
        result = function(task, *arguments, **dict(self.settings))
        task.emit_return(result)
