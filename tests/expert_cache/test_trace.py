"""Reading routing traces."""

import pytest

from overspill.errors import InputError
from overspill.expert_cache.trace import read_trace


def read_expert_indices(path):
    return [access.expert_indices.tolist() for access in read_trace(path).accesses]


def test_byte_order_mark_crlf_blank_lines_and_unknown_fields_are_accepted(tmp_path):
    (tmp_path / "trace").write_bytes(b'\xef\xbb\xbf{"layers": [[1, 0]]}\r\n\r\n{"layers": [[2]], "note": 1}\r\n')
    assert read_expert_indices(tmp_path / "trace") == [[0, 1], [2]]


def test_truncated_last_line_is_skipped_with_a_warning(tmp_path, caplog):
    (tmp_path / "trace").write_text('{"layers": [[1]]}\n{"layers": [[2]]}\n{"layers": [[1')
    assert read_expert_indices(tmp_path / "trace") == [[1], [2]]
    assert "line 3" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no expert accesses"),
        ('{"layers": [[1]]}\n{"layers": [[1\n{"layers": [[1]]}', "line 2"),
        ('{"layers": [[1]]}\n{"layers": [[1], [2]]}', "line 2 has 2 layers, not 1"),
        ("[[1]]", "must be an object"),
        ("[" * 100_000, "line 1"),
        *((f'{{"layers": [{layer}]}}', "list of integers") for layer in ("1", "[-1]", "[1.5]", "[true]", "[4096]")),
        ('{"layers": [[1.0]]}', r"no decimal points or quotes, not \[1.0\]"),
        ('{"layers": [[1]],}', "column 1[78]"),
        ('{"layers": [' + "[]," * 200_000 + "[]]}", "too many lists"),
        ('{"layers": [' + "[]," * 256 + "[1]]}", "257 layers, but the limit is 256"),
        ('{"layers": [[1]], "phase": "warm"}', "phase"),
        ('{"layers": [[1]], "sizes": [1, 2]}', "sizes"),
        ('{"layers": [[1]], "experts": [1]}', "expert 1 of layer 0"),
        ('{"layers": [[1]], "shares": [[2]]}', "shares"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_trace_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "trace").write_text(text)
    with pytest.raises(InputError, match=message):
        read_trace(tmp_path / "trace")


def test_order_maps_each_pass_of_a_loop_to_the_same_experts(tmp_path):
    (tmp_path / "trace").write_text('{"layers": [[0], [1], [0], [1]], "order": [0, 1, 1, 2], "sizes": [5, 6, 6, 7]}')
    assert read_expert_indices(tmp_path / "trace") == [[0], [3], [2], [5]]
    assert read_trace(tmp_path / "trace").size_bytes == [5, 5, 6, 6, 7, 7]
