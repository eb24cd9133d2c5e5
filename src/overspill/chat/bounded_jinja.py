"""A Jinja sandbox that limits a template's text length, memory and CPU time.

A template's syntax tree is checked against an allow-list and instrumented, so that every operation that allocates or
takes more than constant time goes through `bounded_operations` and the rendering's `RenderBudget`.
"""

from collections.abc import Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, override

from jinja2 import Template, nodes
from jinja2.compiler import CodeGenerator, Frame, MacroRef
from jinja2.runtime import Context, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace, missing
from jinja2.visitor import NodeTransformer

from overspill.chat import bounded_operations as operations
from overspill.chat.render_budget import (
    ITEM_BYTES,
    OBJECT_BYTES,
    OutputBuffer,
    RenderBudget,
    check_integer_bits,
    current_budget,
)
from overspill.chat.render_budget import RenderLimitError as RenderLimitError

MAX_RENDERED_CHARS = 16_000_000
_MAX_SOURCE_CHARS = 100_000
_MAX_SYNTAX_NODES = 10_000
_BASE_TIMEOUT_S = 5.0
_TIMEOUT_S_PER_MESSAGE = 0.01
_FRAME_BYTES_PER_NODE = 32

_ALLOWED_NODES = (
    *(nodes.Template, nodes.Output, nodes.If, nodes.For, nodes.Break, nodes.Continue, nodes.Scope, nodes.With),
    *(nodes.Assign, nodes.AssignBlock, nodes.Macro, nodes.CallBlock, nodes.FilterBlock),
    *(nodes.Literal, nodes.Pair, nodes.Keyword, nodes.Name, nodes.NSRef, nodes.Getattr, nodes.Getitem, nodes.Slice),
    *(nodes.BinExpr, nodes.UnaryExpr, nodes.Concat, nodes.Compare, nodes.Operand, nodes.CondExpr),
    *(nodes.Call, nodes.Filter, nodes.Test),
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_DICT_READ_METHODS = frozenset({"get", "items", "keys", "values"})

_max_chars: ContextVar[int] = ContextVar("max_rendered_chars", default=MAX_RENDERED_CHARS)


@contextmanager
def limit_rendering(max_chars: int) -> Iterator[None]:
    """Apply `max_chars` in place of `MAX_RENDERED_CHARS` to the templates that this thread renders."""
    reset_token = _max_chars.set(max_chars)
    try:
        yield
    finally:
        _max_chars.reset(reset_token)


def render_bounded(template: Template, variables: Mapping[str, Any]) -> str:
    """Render a template from `BoundedEnvironment.compile_template`, or raise `RenderLimitError` or a timeout."""
    timeout_s = _BASE_TIMEOUT_S + _TIMEOUT_S_PER_MESSAGE * len(variables.get("messages", ()))
    budget = RenderBudget(_max_chars.get(), timeout_s)
    reset_token = current_budget.set(budget)
    try:
        # `Template.generate` would also rewrite each traceback, which copies every frame's variables.
        return budget.join_output(template.root_render_func(template.new_context(dict(variables))))
    finally:
        current_budget.reset(reset_token)
        budget.release_values()


def _track_value(value: Any, extra_bytes: int = 0) -> Any:
    return current_budget.get().track_value(value, extra_bytes)


def _check_time() -> bool:
    current_budget.get().check_time()
    return True


def _convert_to_text(value: Any) -> str:
    return value if type(value) is str else current_budget.get().convert_to_text(value)


# The functions that instrumented code calls. They are global variables of the template's Python module.
_RUNTIME_FUNCTIONS: Mapping[str, operations.Function] = {
    "track_value": _track_value,
    "check_time": _check_time,
    "convert_to_text": _convert_to_text,
    "check_operand": operations.check_operand,
    "check_membership": operations.check_membership,
    "concatenate_values": operations.concatenate_values,
    "OutputBuffer": OutputBuffer,
}


def _build_call(function_name: str, *arguments: nodes.Expr) -> nodes.Expr:
    """Return a call of one of `_RUNTIME_FUNCTIONS`. A template's source cannot produce an `EnvironmentAttribute`."""
    return nodes.Call(nodes.EnvironmentAttribute(function_name), list(arguments), [], None, None)


def _count_nodes(node: nodes.Node) -> int:
    return sum(1 for _ in node.find_all(nodes.Node))


class _Instrumenter(NodeTransformer):
    """Rejects the syntax that is not allowed, and adds checks to the operations that the sandbox cannot intercept."""

    @override
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        if not isinstance(node, _ALLOWED_NODES):
            operations.reject_operation(f"the syntax {type(node).__name__!r}")
        if getattr(node, "dyn_args", None) or getattr(node, "dyn_kwargs", None):
            operations.reject_operation("argument unpacking with * or **")
        super().generic_visit(node)
        match node:
            case nodes.Const(value=int(value)):
                check_integer_bits(value.bit_length())
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_build_call("check_time"), lineno=node.lineno))
                if isinstance(node.test, nodes.Expr):
                    node.test = nodes.And(_build_call("check_time"), node.test, lineno=node.lineno)
            case nodes.Output():
                node.nodes = [self._wrap_variable("convert_to_text", child) for child in node.nodes]
            case nodes.Pair():
                node.key = self._wrap_variable("check_operand", node.key)
            case nodes.Concat():
                return _build_call("concatenate_values", *node.nodes)
            case nodes.Compare():
                return self._instrument_comparison(node)
            case (
                nodes.List()
                | nodes.Dict()
                | nodes.Tuple(ctx="load")
                | nodes.Getitem(arg=nodes.Slice())
                | nodes.Name(name="varargs" | "kwargs", ctx="load")
            ):
                return _build_call("track_value", node)
        return node

    def _instrument_comparison(self, node: nodes.Compare) -> nodes.Expr:
        first = node.ops[0]
        if len(node.ops) == 1 and first.op in {"in", "notin"}:
            membership = _build_call("check_membership", node.expr, first.expr)
            return membership if first.op == "in" else nodes.Not(membership)
        if any(operand.op in {"in", "notin"} for operand in node.ops):
            operations.reject_operation("'in' in a chained comparison")
        # The smaller operand bounds the cost of a comparison, so it is enough to check one of each pair.
        if not isinstance(first.expr, nodes.Const):
            node.expr = self._wrap_variable("check_operand", node.expr)
        for operand in node.ops[1:]:
            operand.expr = self._wrap_variable("check_operand", operand.expr)
        return node

    def _wrap_variable(self, function_name: str, node: nodes.Expr) -> nodes.Expr:
        return node if isinstance(node, nodes.Const | nodes.TemplateData) else _build_call(function_name, node)


class _BoundedCodeGenerator(CodeGenerator):
    _frame_bytes = OBJECT_BYTES  # Of the macro or recursive loop whose buffer is created next.

    @override
    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:
        if not isinstance(node.node, nodes.EnvironmentAttribute):
            super().visit_Call(node, frame, forward_caller=forward_caller)
            return
        self.write(f"{node.node.name}(")
        for argument in node.args:
            self.visit(argument, frame)
            self.write(", ")
        self.write(")")

    @override
    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if node.recursive:
            self._frame_bytes = OBJECT_BYTES + _FRAME_BYTES_PER_NODE * _count_nodes(node)
        super().visit_For(node, frame)

    @override
    def macro_body(self, node: nodes.Macro | nodes.CallBlock, frame: Frame) -> tuple[Frame, MacroRef]:
        self._frame_bytes = OBJECT_BYTES + _FRAME_BYTES_PER_NODE * _count_nodes(node)
        return super().macro_body(node, frame)

    @override
    def macro_def(self, macro_ref: MacroRef, frame: Frame) -> None:
        self.write("track_value(")
        super().macro_def(macro_ref, frame)
        variable_count = len({name.name for name in macro_ref.node.find_all(nodes.Name)})
        self.write(f", {ITEM_BYTES * variable_count})")  # For its closure.

    @override
    def buffer(self, frame: Frame) -> None:
        frame.buffer = self.temporary_identifier()
        self.writeline(f"{frame.buffer} = OutputBuffer({self._frame_bytes})")
        self._frame_bytes = OBJECT_BYTES


class _BoundedLoopContext(LoopContext):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _track_value(self)

    @property
    @override
    def length(self) -> int:
        """The item count. Jinja finds an iterator's by collecting the remaining items."""
        if self._length is None and not isinstance(self._iterable, Sized):
            self._remaining_items = current_budget.get().collect_items(self._iterator)
            self._iterator = iter(self._remaining_items)
            self._length = len(self._remaining_items) + self.index + (self._after is not missing)
        return super().length


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """Jinja's immutable sandbox, restricted to operations with a bounded cost. It compiles one template."""

    code_generator_class = _BoundedCodeGenerator
    intercepted_binops = frozenset(operations.BINARY_OPERATORS)
    concat = staticmethod(OutputBuffer.get_text)  # type: ignore[assignment]

    def __init__(self, functions: Mapping[str, operations.Function], **options: Any) -> None:
        """`functions` become global functions that take one string. They must bound their own cost."""
        super().__init__(optimized=False, **options)  # The optimizer evaluates expressions outside any budget.
        self.filters = operations.build_filters(self)
        self.tests.update(operations.build_tests(self))
        self.globals.update(functions)
        self._functions = tuple(functions.values())
        self._namespace_bytes = 0

    def compile_template(self, source: str) -> Template:
        """Return a template for `render_bounded`."""
        if len(source) > _MAX_SOURCE_CHARS:
            raise ValueError(f"its {len(source)} characters exceed the limit of {_MAX_SOURCE_CHARS}")
        tree = self.parse(source)
        if _count_nodes(tree) > _MAX_SYNTAX_NODES:
            raise ValueError(f"its syntax tree exceeds the limit of {_MAX_SYNTAX_NODES} nodes")
        self._namespace_bytes = ITEM_BYTES * len({target.attr for target in tree.find_all(nodes.NSRef)})
        template = self.from_string(_Instrumenter().visit(tree).set_environment(self))
        template.root_render_func.__globals__.update(_RUNTIME_FUNCTIONS, LoopContext=_BoundedLoopContext)
        return template

    @override
    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return operations.BINARY_OPERATORS[operator](left, right)

    @override
    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict:  # The same result as the sandbox's, without its exceptions and type checks.
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
            if attribute in _DICT_READ_METHODS:
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    @override
    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(argument) is str and type(obj) is dict and argument in obj:
            return obj[argument]
        _check_time()  # A filter can look up many attribute paths in one call.
        if isinstance(argument, (str, int)):
            return super().getitem(obj, argument)
        return _track_value(super().getitem(obj, operations.check_operand(argument)))

    @override
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in {str, Namespace, _BoundedLoopContext}:  # The sandbox's other checks exclude none of these.
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    @override
    def wrap_str_format(self, value: Any) -> None:
        """Leave `str.format` unwrapped, because `call` replaces it with a sandboxed and bounded version."""

    @override
    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("_loop_vars", None)  # Jinja adds this for functions that take the context.
        if isinstance(function, Macro):
            return function(context.eval_ctx, *args, **kwargs)
        if isinstance(function, (LoopContext, Undefined)):  # `Undefined` raises an error that names the variable.
            return function(*args, **kwargs)
        if isinstance(getattr(function, "__self__", None), LoopContext):  # `loop.cycle` and `loop.changed`.
            return function(*operations.check_operand(args), **kwargs)
        if function is safe_range:
            return _track_value(safe_range(*args, **kwargs))
        if function is Namespace or function is dict:
            if not all(isinstance(argument, dict) for argument in args):
                operations.reject_operation(f"a positional argument of {function.__name__} that is not a dict")
            item_count = sum(map(len, args)) + len(kwargs)
            return _track_value(function(*args, **kwargs), self._namespace_bytes + ITEM_BYTES * item_count)
        if function in self._functions:
            return _track_value(function(*map(_convert_to_text, (*args, *kwargs.values()))))
        return operations.call_method(self, function, args, kwargs)
