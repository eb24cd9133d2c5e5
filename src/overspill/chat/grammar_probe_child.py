"""The script that `grammar_probe` runs. It imports nothing from Overspill, so that its process stays small.

Standard input has a JSON header line, and then one grammar per line as a JSON string. For each grammar, one line of
standard output has the fields of `ProbeResult` as a JSON list.
"""

import json
import sys

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_OUT_OF_MEMORY_STATUS = 3
_MAX_ERROR_CHARS = 2000


def main() -> None:
    header = json.loads(sys.stdin.readline())
    limits = LLParserLimits(**header["parser_limits"])
    tokenizer = LLTokenizer("byte")  # Each token id is a byte value.
    # A first grammar pages in the library's code, which must not count as the size of the next one.
    LLMatcher(tokenizer, 'start: %json {"type": "object"}', limits=limits)
    process = psutil.Process()
    baseline = process.memory_info()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would contain the schema.
        if sys.platform == "linux":
            data_limit = baseline.data + header["limit_bytes"]
            resource.setrlimit(resource.RLIMIT_DATA, (data_limit, data_limit))

    prefill_ids = list(header["prefill"].encode())
    for line in sys.stdin:
        matcher = LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits)
        error = matcher.get_error()[:_MAX_ERROR_CHARS]
        matches_prefill = True
        if prefill_ids:
            matches_prefill = not error and matcher.try_consume_tokens(prefill_ids) == len(prefill_ids)
        size_bytes = process.memory_info().rss - baseline.rss
        print(json.dumps([size_bytes, error, matches_prefill]))
        del matcher  # Otherwise it would stay alive while the next one compiles.


if __name__ == "__main__":
    try:
        main()
    except MemoryError:
        sys.exit(_OUT_OF_MEMORY_STATUS)
