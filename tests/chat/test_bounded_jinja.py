"""A template's memory and CPU time are bounded, and published templates render as in unbounded Jinja.

Without any limit, each template here allocates at most about 100 MB and ends within seconds.
"""

import json
import tracemalloc
from datetime import datetime

import pytest
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from overspill.chat import bounded_jinja
from overspill.chat.bounded_jinja import limit_rendering
from overspill.chat.render_budget import RenderLimitError, RenderTimeoutError
from overspill.chat.template import ChatTemplate, _GenerationExtension, _raise_template_error
from overspill.errors import CheckpointError, InputError

MAX_CHARS = 50_000
RESERVED_BYTES = 12 * MAX_CHARS  # As in the engine.
NOW = datetime(2001, 2, 3)
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
PROLOGUE = "{% set text = 'x' * 5000 %}{% set ns = namespace(value=0) %}"
PROPERTIES = {"city": {"type": "string", "description": "A <é>\nb", "enum": ["a", "b"]}, "days": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get", "description": "Get it.", "parameters": PARAMETERS}}]


def make_template(source):
    return ChatTemplate(source, SPECIAL_TOKENS, lambda: NOW)


def compile_unbounded(source):
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationExtension]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals.update(SPECIAL_TOKENS, raise_exception=_raise_template_error, strftime_now=NOW.strftime)
    environment.globals.update(documents=None, add_generation_prompt=True)
    return environment.from_string(source)


def make_conversation(turn_count, arguments=None):
    """Return a conversation, with a tool call and its result in each turn if `arguments` is given."""
    messages = [{"role": "system", "content": "Be brief."}]
    for index in range(turn_count):
        messages.append({"role": "user", "content": f" Question {index} <é>\n" * 5})
        if arguments is not None:
            call = {"id": f"{index:09}", "type": "function", "function": {"name": "get", "arguments": arguments}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "name": "get", "content": '{"a": 1}'})
        messages.append({"role": "assistant", "content": "<think>\nHm.\n</think>\n\nAn answer."})
    return [*messages, {"role": "user", "content": "Thanks"}]


def repeat_statement(statement, count):
    return f"{{% for index in range({count}) %}}{statement}{{% endfor %}}"


AMPLIFYING_EXPRESSIONS = [
    *(f"'a'.{name}(10000000)" for name in ("ljust", "rjust", "center", "zfill")),
    "text.replace('x', text)",
    "text | replace('', text)",
    "text.join(text)",
    "range(2000) | join(text)",
    "([text] * 2000) | join",
    "([text] * 2000) | string",
    "([text] * 2000) | tojson",
    "([text] * 2000) | sort",
    "([text] * 2000) | map('upper') | list",
    "([text] * 2000) ~ ''",
    "([text] * 2000) is lower",
    "[text] * 2000",
    "namespace(value=[text] * 2000)",
    "raise_exception([text] * 2000)",
    "[0] * 10000000",
    "range(100000) | list",
    "('ab ' * 16000).split()",
    "('ab,' * 16000).split(sep=',', maxsplit=-1)",
    "'a' | indent(10000000, true)",
    "[[1]] | tojson(indent=10000000)",
    "range(1000) | list | tojson(separators=(text, text))",
    "'%10000000d' % 1",
    "'%.10000000f' | format(1)",
    "'{:10000000}'.format(1)",
    "'{:{}}'.format(1, 10000000)",
    "('{0}' * 500).format(text)",
]
ACCUMULATING_SOURCES = [
    repeat_statement("{% set ns.value = [ns.value, text ~ index] %}", 2000),
    repeat_statement("{% set ns.value = [ns.value, text[1:]] %}", 2000),
    repeat_statement("{% set ns.value = (ns.value,) %}", 20000),
    repeat_statement("{% set ns.value = namespace(next=ns.value) %}", 20000),
    repeat_statement("{% set ns.value = {'a': ns.value}.items() | first %}", 20000),
    "{% macro keep() %}{% set ns.value = varargs %}{% endmacro %}" + repeat_statement("{{ keep(ns.value) }}", 20000),
    "{% set block %}" + repeat_statement("{{ text }}", 2000) + "{% endset %}",
    "{% macro f(n) %}{{ text * 9 }}{{ f(n - 1) if n }}{% endmacro %}{{ f(40) | length }}",
    "{% for index in range(100000) if true %}{{ loop.length }}{% break %}{% endfor %}",
    repeat_statement("{% set ns.value = (ns.value, ns.value) %}", 22) + "{{ ns.value == ns.value[0] }}",
    repeat_statement("{% set ns.value = (ns.value, ns.value) %}", 22) + "{{ {}[ns.value] }}",
]


@pytest.mark.parametrize("source", [*(f"{{{{ {code} }}}}" for code in AMPLIFYING_EXPRESSIONS), *ACCUMULATING_SOURCES])
def test_memory_stays_within_the_reservation(source):
    template = make_template("{% if messages %}" + PROLOGUE + source + "{% endif %}")
    template.render([], {})  # Compiles it.
    tracemalloc.start()
    try:
        with limit_rendering(MAX_CHARS), pytest.raises(RenderLimitError):
            template.render([{}], {})
        assert tracemalloc.get_traced_memory()[1] < RESERVED_BYTES
    finally:
        tracemalloc.stop()


def test_freed_values_do_not_count_toward_the_limit():
    source = "{% set ns = namespace(text='') %}" + repeat_statement("{% set ns.text = ns.text + 'x' * 20 %}", 2000)
    with limit_rendering(MAX_CHARS):
        assert make_template(source + "{{ ns.text }}").render([], {}) == "x" * 40_000


@pytest.mark.parametrize(
    "source",
    [
        repeat_statement(repeat_statement("", 3000), 3000),
        repeat_statement("{% for inner in range(100000) if false %}{% endfor %}", 100),
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(17) }}",
        "{{ range(100000)" + " | select" * 50 + " | reject | list }}",
    ],
)
def test_cpu_time_is_limited(monkeypatch, source):
    monkeypatch.setattr(bounded_jinja, "_BASE_TIMEOUT_S", 0.02)
    with pytest.raises(RenderTimeoutError, match="CPU time"):
        make_template(source).render([], {})


@pytest.mark.parametrize(
    ("source", "error_type", "message"),
    [
        ("{{ 'a'.expandtabs(8) }}", InputError, "str.expandtabs is not allowed"),
        ("{{ (1).to_bytes(8) }}", InputError, "int.to_bytes is not allowed"),
        ("{{ ['a'] | map('center') | list }}", InputError, "filter 'center' is not allowed"),
        ("{{ lipsum(1) }}", InputError, "lorem_ipsum' is not allowed"),
        ("{{ '%*d' % (9, 1) }}", InputError, "format .* is not allowed"),
        ("{{ '%9d' is odd }}", InputError, "unsupported operand"),
        ("{{ '{0.__class__.__mro__}'.format(1) }}", InputError, "unsafe"),
        ("{{ 9 ** 9999 }}", InputError, "256 bits"),
        ("{{ 1 | round(-9999) }}", InputError, "256 bits"),
        ("{{ ('a' * 40000).strip('b' * 40000) }}", InputError, "comparisons"),
        ("{{ strftime_now('%c' * 999) }}", InputError, "256 characters"),
        ("{{ range(*[1]) }}", CheckpointError, "argument unpacking"),
        ("{% block a %}{% endblock %}", CheckpointError, "'Block' is not allowed"),
        pytest.param("a" * 100_001, CheckpointError, "limit of 100000", id="source_length"),
        pytest.param("{{ a }}" * 10_001, CheckpointError, "10000 nodes", id="node_count"),
    ],
)
def test_rejected_operation_is_named_in_the_error(source, error_type, message):
    with pytest.raises(error_type, match=message):
        make_template(source).render([], {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ '%03d %s' % (1, 'a') }}{{ '{:>4}{x!r}'.format(1, x='a') }}{{ '-'.join('ab') }}{{ 2 ** 8 - 1 }}",
        "{{ ('<' | safe) + '<' }}{{ '<' | e }}{{ 'a b' | title }}{{ 'a\nb' | indent(2) }}{{ 1.26 | round(1) }}",
        "{{ 'bAa' | unique | sort | reverse | list }}{{ {'b': 1, 'a': 2} | dictsort }}{{ [1, 2] | max }}",
        "{% for x in 'abc' if x != 'b' %}{{ loop.last }}{{ loop.length }}{{ loop.cycle(1, 2) }}{% endfor %}",
        "{% for x in [[1], 2] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% macro f() %}{{ caller() }}{{ kwargs }}{% endmacro %}{% call f(a=1) %}b{% endcall %}",
        "{% filter upper %}a{% endfilter %}{% set x | trim %} b {% endset %}{{ x }}{{ 1 < 2 < 3 }}{{ 1 not in [2] }}",
    ],
)
def test_allowed_operations_match_unbounded_jinja(source):
    assert make_template(source).render([], {}) == compile_unbounded(source).render()


def test_published_templates_match_unbounded_jinja(peer_source):
    arguments = {"city": "a\nb", "days": [1, {"x": None}]}
    cases = [
        (make_conversation(2), None),
        (make_conversation(2)[1:], None),
        (make_conversation(2, arguments), TOOLS),
        (make_conversation(2, arguments)[1:-2], TOOLS),
        (make_conversation(2, json.dumps(arguments)), TOOLS),
    ]
    paths = sorted((peer_source / "models" / "templates").glob("*.jinja"))
    assert paths
    for path in paths:
        source = path.read_text("utf-8")
        template = make_template(source)
        if path.stem == "n4ze3m-tiny-voca-tts":  # A speech model's text normaliser, which exceeds the size limit.
            with pytest.raises(CheckpointError, match="characters exceed the limit"):
                template.render([], {})
            continue
        reference = compile_unbounded(source)
        for messages, tools in cases:
            try:
                expected = reference.render(messages=messages, tools=tools)
            except Exception:
                with pytest.raises(InputError):
                    template.render(messages, {"tools": tools})
            else:
                with limit_rendering(MAX_CHARS):
                    assert template.render(messages, {"tools": tools}) == expected, path.name
