"""The operators, methods, filters and tests that a chat template may use.

An operation that can amplify its input is checked against the current `RenderBudget` before it runs. The others
allocate at most a constant multiple of their input, and their results are tracked afterwards.
"""

import json
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, wraps
from typing import Any, NoReturn, override

from jinja2 import Environment, Undefined
from jinja2.exceptions import SecurityError
from jinja2.filters import make_attrgetter
from jinja2.sandbox import SandboxedFormatter

from overspill.chat.render_budget import ITEM_BYTES, TRACKING_BYTES, check_integer_bits, current_budget

type Function = Callable[..., Any]

_MAX_COMPARISONS = 1_000_000_000  # Character comparisons in one call that cannot be interrupted.
_MAX_SPECIFIER_CHARS = 256  # The length limit of an attribute path or a format specifier.
_MAX_NUMBER_CHARS = 512  # The longest formatted number, without padding.
_MAX_ESCAPE_CHARS = 5  # The longest escape of a character that is added to a string marked as `safe`.
_PERCENT_FIELD = re.compile(r"%(?:(?:\(\w*\))?[-#0 +]*+(\d*+)(?:\.(\d*+))?([%cdeEfFgGiorsuxX]))?")
_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_WHITESPACE = re.compile(r"\s+")

# These take time proportional to the product of the lengths of the string and the argument, in the worst case.
_SEARCH_METHODS = {"strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"}
_PADDING_METHODS = {"center", "ljust", "rjust", "zfill"}
_STRING_METHODS = {
    *_SEARCH_METHODS,
    *_PADDING_METHODS,
    *("capitalize", "casefold", "lower", "title", "upper", "count", "find", "index", "startswith", "endswith"),
    *("isalnum", "isalpha", "isascii", "isdigit", "islower", "isnumeric", "isspace", "isupper"),
    *("partition", "removeprefix", "removesuffix", "replace", "split", "splitlines"),
}


def reject_operation(description: str, *_args: Any, **_kwargs: Any) -> NoReturn:
    raise SecurityError(f"{description} is not allowed in a chat template")


def check_specifier(specifier: Any) -> None:
    if isinstance(specifier, str) and len(specifier) > _MAX_SPECIFIER_CHARS:
        reject_operation(f"a format specifier or attribute path of more than {_MAX_SPECIFIER_CHARS} characters")


def _check_comparisons(comparison_count: int) -> None:
    if comparison_count > _MAX_COMPARISONS:
        reject_operation(f"a search with more than {_MAX_COMPARISONS} comparisons")


def check_operand[T](value: T) -> T:
    """Return `value`, if comparing or hashing it takes bounded time."""
    budget = current_budget.get()
    budget.check_time()
    if not isinstance(value, (str, int)):
        budget.measure_repr(value)
    return value


def check_membership(item: Any, container: Any) -> bool:
    """Return `item in container`."""
    check_operand(item)
    if isinstance(container, (str, dict, Undefined)):
        return item in container
    if isinstance(container, (list, tuple)) and isinstance(item, str):
        _check_comparisons(len(container) * len(item))
        return item in container
    return any(item is candidate or item == candidate for candidate in current_budget.get().track_items(container))


def _add_values(left: Any, right: Any) -> Any:
    budget = current_budget.get()
    if type(left) is str and type(right) is str:
        if len(left) + len(right) > budget.max_chars:
            budget.check_length(len(left) + len(right))
    elif isinstance(left, str) and isinstance(right, str):
        budget.check_length(sum(len(text) * (_MAX_ESCAPE_CHARS if type(text) is str else 1) for text in (left, right)))
    elif isinstance(left, (list, tuple)) and isinstance(right, (list, tuple)):
        budget.check_memory(ITEM_BYTES * (len(left) + len(right)))
    else:
        return _apply_arithmetic(operator.add, left, right)
    return budget.track_value(left + right)


def _multiply_values(left: Any, right: Any) -> Any:
    budget = current_budget.get()
    sequence, count = (right, left) if isinstance(left, int) else (left, right)
    if isinstance(sequence, str) and isinstance(count, int):
        budget.check_length(len(sequence) * count)
    elif isinstance(sequence, (list, tuple)) and isinstance(count, int):
        budget.check_memory(ITEM_BYTES * len(sequence) * count)
    else:
        return _apply_arithmetic(operator.mul, left, right)
    return budget.track_value(sequence * count)


def _raise_to_power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        check_integer_bits((base.bit_length() - 1) * max(exponent, 0))
    return _apply_arithmetic(operator.pow, base, exponent)


def _apply_modulo(left: Any, right: Any) -> Any:
    if not isinstance(left, str):
        return _apply_arithmetic(operator.mod, left, right)
    budget = current_budget.get()
    field_chars = budget.measure_repr(right) + _MAX_NUMBER_CHARS
    char_count = len(left)
    for field in _PERCENT_FIELD.finditer(left):
        width, precision, conversion = field.groups()
        if conversion is None or type(left) is not str:
            reject_operation(f"the format {left[field.start() : field.start() + 10]!r}")
        char_count += field_chars + int(width or 0) + int(precision or 0)
        budget.check_length(char_count)
    return budget.track_value(left % right)


def _apply_arithmetic(function: Function, *operands: Any) -> Any:
    for operand in operands:
        if not isinstance(operand, (int, float, Undefined)):  # `Undefined` raises an error that names the variable.
            type_names = " and ".join(type(value).__name__ for value in operands)
            raise TypeError(f"unsupported operand types for {function.__name__}: {type_names}")
    result = function(*operands)
    if isinstance(result, int):
        check_integer_bits(result.bit_length())
    return result


def concatenate_values(*values: Any) -> str:
    """The `~` operator."""
    return _join_texts("", values)


def _join_texts(separator: str, values: Sequence[Any]) -> str:
    budget = current_budget.get()
    texts = [value if type(value) is str else budget.convert_to_text(value) for value in values]
    budget.check_length(sum(map(len, texts)) + len(separator) * (len(texts) - 1))
    return budget.track_value(str.join(separator, texts))


BINARY_OPERATORS: Mapping[str, Function] = {
    "+": _add_values,
    "-": partial(_apply_arithmetic, operator.sub),
    "*": _multiply_values,
    "**": _raise_to_power,
    "%": _apply_modulo,
}


class _BoundedFormatter(SandboxedFormatter):
    """Implements one call of `str.format`."""

    _char_count = 0

    @override
    def convert_field(self, value: Any, conversion: str | None) -> Any:
        budget = current_budget.get()
        budget.check_length(budget.measure_repr(value))
        return super().convert_field(value, conversion)

    @override
    def format_field(self, value: Any, format_spec: str) -> Any:
        budget = current_budget.get()
        check_specifier(format_spec)
        budget.check_length(self._char_count + sum(map(int, re.findall(r"\d+", format_spec))))
        text = budget.track_value(format(value, format_spec))
        self._char_count += len(text)
        return text


def call_method(environment: Environment, method: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a bound method of a string, list or dict, if it is allowed."""
    budget = current_budget.get()
    name = getattr(method, "__name__", type(method).__name__)
    owner = getattr(method, "__self__", None)
    if isinstance(owner, dict):
        if name == "get":
            if args and type(args[0]) is not str:
                check_operand(args[0])
            return method(*args, **kwargs)
        if name == "items":  # A view would create untracked tuples.
            return budget.collect_items(method(*args, **kwargs))
        if name in {"keys", "values", "copy"}:
            return budget.track_value(method(*args, **kwargs))
    elif isinstance(owner, (list, tuple)) and name in {"count", "index"}:
        check_operand(owner)
        return method(*args, **kwargs)
    elif isinstance(owner, str) and name in _STRING_METHODS:
        _check_string_method(owner, name, [*args, *map(kwargs.get, sorted(kwargs, reverse=True))], kwargs)
        result = method(*args, **kwargs)
        if isinstance(result, (list, tuple)):
            for piece in result:
                budget.track_value(piece)
        return budget.track_value(result)
    elif type(owner) is str and name == "join":
        return _join_texts(owner, budget.collect_items(*args))
    elif type(owner) is str and name == "format":
        budget.check_memory(TRACKING_BYTES * (owner.count("{") + owner.count("}")))
        return budget.track_value(_BoundedFormatter(environment).vformat(owner, args, kwargs))
    reject_operation(f"calling {name!r}" if owner is None else f"the method {type(owner).__name__}.{name}")


def _check_string_method(text: str, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """`args` includes the values of `kwargs`, with `sep` before `maxsplit`."""
    budget = current_budget.get()
    budget.check_time()
    for argument in args:
        if type(argument) is not str:
            check_operand(argument)
    first_argument = args[0] if args else None
    if name in _SEARCH_METHODS and isinstance(first_argument, str):
        _check_comparisons(len(text) * len(first_argument))
    if name in _PADDING_METHODS:
        budget.check_length(operator.index(args[0]))
    elif name == "replace":
        old, new = args[:2]
        if not isinstance(new, str) or kwargs.keys() - {"count"}:
            raise TypeError("replace() takes two strings as positional arguments")
        new_chars = len(new) * (1 if type(text) is str else _MAX_ESCAPE_CHARS)
        budget.check_length(len(text) + text.count(old) * (new_chars - len(old)))
    elif name in {"split", "rsplit", "splitlines"}:
        if name == "splitlines":
            separator_count = sum(map(text.count, _LINE_BREAKS))
        elif isinstance(first_argument, str):
            separator_count = text.count(first_argument)
        else:
            separator_count = sum(1 for _ in _WHITESPACE.finditer(text))
        budget.check_memory((ITEM_BYTES + TRACKING_BYTES) * separator_count)


def _dump_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The `tojson` filter of transformers, which unlike Jinja's escapes no HTML and keeps the order of keys."""
    budget = current_budget.get()
    budget.check_length(budget.measure_repr(value))
    if isinstance(indent, int):
        budget.check_length(indent)
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return budget.track_value(encoder.encode(value))
    return budget.track_value(budget.join_output(encoder.iterencode(value)))


def _join_items(environment: Environment, value: Any, d: Any = "", attribute: Any = None) -> str:
    """The `join` filter, with Jinja's parameter names."""
    budget = current_budget.get()
    check_specifier(attribute)
    items = budget.collect_items(map(make_attrgetter(environment, attribute), value))
    return _join_texts(budget.convert_to_text(d), items)


def _replace_text(s: Any, old: Any, new: Any, count: int | None = None) -> str:
    """The `replace` filter, with Jinja's parameter names."""
    budget = current_budget.get()
    text, old_text, new_text = (str(budget.convert_to_text(value)) for value in (s, old, new))
    _check_string_method(text, "replace", (old_text, new_text), {})
    return budget.track_value(text.replace(old_text, new_text, -1 if count is None else count))


def _format_text(value: Any, *args: Any, **kwargs: Any) -> Any:
    return _apply_modulo(current_budget.get().convert_to_text(value), kwargs or args)


def _prepare_text(value: Any, *_args: Any, **_kwargs: Any) -> str:
    return current_budget.get().convert_to_text(value)


def _prepare_trim(value: Any, chars: Any = None) -> str:
    text = _prepare_text(value)
    if isinstance(chars, str):
        _check_comparisons(len(text) * len(chars))
    return text


def _prepare_expansion(value: Any) -> str:
    """For a filter that creates a string for each word, or escapes each character."""
    text = _prepare_text(value)
    current_budget.get().check_memory(ITEM_BYTES * len(text))
    return text


def _prepare_indent(value: Any, width: Any = 4, *_args: Any, **_kwargs: Any) -> Any:
    budget = current_budget.get()
    text = _prepare_text(value)
    line_count = sum(map(text.count, _LINE_BREAKS)) + 1
    budget.check_memory(TRACKING_BYTES * line_count)
    budget.check_length(len(text) + line_count * (len(width) if isinstance(width, str) else operator.index(width)))
    return value if isinstance(value, Undefined) else text


def _prepare_number(value: Any, *_args: Any, **_kwargs: Any) -> Any:
    return check_operand(value)


def _prepare_rounding(value: Any, precision: int = 0, *_args: Any, **_kwargs: Any) -> Any:
    check_integer_bits(abs(precision))  # Rounding computes 10 ** precision.
    return _apply_arithmetic(operator.pos, value)


def _prepare_iteration(value: Any, *args: Any, **kwargs: Any) -> Any:
    """For a filter that reads one item at a time."""
    for argument in (*args[:1], kwargs.get("attribute")):
        check_specifier(check_operand(argument))
    for argument in args[1:2]:  # The name of a test.
        check_operand(argument)
    return current_budget.get().track_items(value) if value else value


def _prepare_sorting(value: Any, *args: Any, **kwargs: Any) -> Any:
    """For a filter that copies and compares the keys of all items."""
    budget = current_budget.get()
    items = value if isinstance(value, dict) else budget.collect_items(value)
    key_count = 1
    for argument in (*args, *kwargs.values()):
        check_specifier(check_operand(argument))
        key_count += argument.count(",") if isinstance(argument, str) else 0
    budget.check_memory(key_count * (budget.measure_repr(items) + TRACKING_BYTES * len(items)))
    return items


def _prepare_unique(value: Any, *args: Any, **kwargs: Any) -> Any:
    budget = current_budget.get()
    items = _prepare_sorting(value, *args, **kwargs)
    return budget.track_value(budget.track_items(items), budget.measure_repr(items))  # The filter keeps their keys.


def _prepare_reversal(value: Any) -> Any:
    return value if isinstance(value, (str, list)) else current_budget.get().collect_items(value)


def _guard_filter(function: Function, prepare_value: Function) -> Function:
    """Return a filter that applies `function` to the result of `prepare_value`, and tracks what it returns."""
    value_index = 1 if hasattr(function, "jinja_pass_arg") else 0  # Jinja passes such a filter its context first.

    @wraps(function)
    def call_filter(*args: Any, **kwargs: Any) -> Any:
        budget = current_budget.get()
        value = prepare_value(*args[value_index:], **kwargs)
        result = function(*args[:value_index], value, *args[value_index + 1 :], **kwargs)
        if type(result) is str:
            return budget.track_value(result)
        if isinstance(result, list):
            return budget.collect_items(result)
        if isinstance(result, Iterator):
            return budget.track_value(budget.track_items(result), ITEM_BYTES * (len(args) + len(kwargs)))
        return budget.track_value(result)

    return call_filter


def _collect_items(value: Any) -> list[Any]:
    return current_budget.get().collect_items(value)


_FILTER_GUARDS: Mapping[Function, Sequence[str]] = {
    _prepare_text: ("capitalize", "lower", "safe", "string", "upper"),
    _prepare_trim: ("trim",),
    _prepare_expansion: ("e", "escape", "title", "wordcount"),
    _prepare_indent: ("indent",),
    _prepare_number: ("abs", "float", "int"),
    _prepare_rounding: ("round",),
    _prepare_iteration: ("map", "reject", "rejectattr", "select", "selectattr"),
    _prepare_sorting: ("dictsort", "max", "min", "sort"),
    _prepare_unique: ("unique",),
    _prepare_reversal: ("reverse",),
    lambda value: value: ("first", "items", "last"),
}
_CONSTANT_TIME_FILTERS = ("count", "d", "default", "length")
_CONSTANT_TIME_TESTS = (
    *("boolean", "callable", "defined", "escaped", "false", "float", "integer", "iterable", "mapping", "none"),
    *("number", "sameas", "sequence", "string", "true", "undefined"),
)
_COMPARING_TESTS = (
    *("!=", "<", "<=", "==", ">", ">=", "eq", "equalto", "ge", "greaterthan", "gt", "le", "lessthan", "lt", "ne"),
    *("lower", "upper"),
)


def build_filters(environment: Environment) -> dict[str, Function]:
    """Return the replacement for `environment.filters`. A filter that is not allowed raises when it is called."""
    builtin_filters: Mapping[str, Function] = environment.filters
    filters: dict[str, Function] = {name: partial(reject_operation, f"the filter {name!r}") for name in builtin_filters}
    filters.update({name: builtin_filters[name] for name in _CONSTANT_TIME_FILTERS})
    for prepare_value, names in _FILTER_GUARDS.items():
        filters.update({name: _guard_filter(builtin_filters[name], prepare_value) for name in names})
    filters.update(
        format=_format_text,
        join=partial(_join_items, environment),
        list=_collect_items,
        replace=_replace_text,
        tojson=_dump_json,
    )
    return filters


def _call_comparing_test(function: Function, value: Any, *args: Any) -> Any:
    return function(check_operand(value), *args)


def build_tests(environment: Environment) -> dict[str, Function]:
    """Return the replacement for `environment.tests`."""
    builtin_tests: Mapping[str, Any] = environment.tests
    tests: dict[str, Function] = {name: partial(reject_operation, f"the test {name!r}") for name in builtin_tests}
    tests.update({name: builtin_tests[name] for name in _CONSTANT_TIME_TESTS})
    tests.update({name: partial(_call_comparing_test, builtin_tests[name]) for name in _COMPARING_TESTS})
    tests.update({name: partial(_apply_arithmetic, builtin_tests[name]) for name in ("divisibleby", "even", "odd")})
    tests["in"] = check_membership
    return tests
