"""`overspill run`."""

import json
import re
import signal
import subprocess
import sys

import pytest

from overspill.cli.output import print_stream
from tests.support import tiny
from tests.support.cli import build_cli_command, get_cli_error, run_cli


def test_reply_goes_to_stdout_and_a_summary_line_to_stderr(moe_gguf, reference_llm):
    result = run_cli("run", moe_gguf, "Hi", "--max-tokens", 9, "--temperature", 2, "--seed", 4, "--top-k", 20)
    assert result.stdout == reference_llm.chat("Hi", max_tokens=9, temperature=2, seed=4, top_k=20).text + "\n"
    assert re.fullmatch(r"9 tokens at .* tokens/s .* expert hits 100% \| peak memory \d+ MiB of .*\n", result.stderr)


def test_json_output_has_the_reply_and_the_stats(moe_gguf, reference_llm):
    output = run_cli("run", moe_gguf, "a<end>b", "--raw", "--json", "--max-tokens", 9, "--ignore-eos").stdout
    result = json.loads(output)
    assert (result["token_ids"], result["logprobs"]) == tiny.generate_uncached(reference_llm, "a<end>b", 9)
    assert result["prompt_tokens"] == 3
    assert result["cached_tokens"] == 0
    assert all(result[key] > 0 for key in ("ttft_s", "prefill_tok_s", "decode_tok_s", "peak_rss_bytes"))
    assert result["experts"].keys() >= {"hits", "misses", "evictions", "bytes_read"}
    assert result["kv"]["peak_bytes"] > 0


def test_argument_stdin_and_windows_file_give_the_same_prompt(moe_gguf, tmp_path):
    prompt_path = tmp_path / "prompt"
    prompt_path.write_bytes("\ufeffcafé\r\nau lait\r\n\r\n".encode())
    arguments = ["run", moe_gguf, "--json", "--max-tokens", 3]
    results = [
        run_cli(*arguments, "café\nau lait"),
        run_cli(*arguments, stdin_text="café\nau lait\n"),
        run_cli(*arguments, "--prompt-file", prompt_path),
    ]
    argument_logprobs, stdin_logprobs, file_logprobs = (json.loads(result.stdout)["logprobs"] for result in results)
    assert argument_logprobs == stdin_logprobs == file_logprobs


@pytest.mark.parametrize(
    ("arguments", "expected_pattern"),
    [
        (["Hi", "--memory", "20MiB"], r"too small.*--memory \d+MiB"),
        (["Hi", "--memory", "lots"], "'lots' is not a size"),
        (["x" * 600], "context of 512 tokens"),
        (["Hi", "--temperature", "-1"], "temperature must be"),
        (["--prompt-file", "absent.txt"], "cannot read absent.txt"),
        (["--prompt-file", sys.executable], "not UTF-8"),
        (["Hi", "--prompt-file", "absent.txt"], "two prompts"),
        ([], "empty"),
    ],
)
def test_invalid_input_gets_a_one_line_error(moe_gguf, arguments, expected_pattern):
    assert re.search(expected_pattern, get_cli_error("run", moe_gguf, *arguments))


def test_missing_or_truncated_checkpoint_gets_a_one_line_error(moe_gguf, tmp_path):
    model_path = tmp_path / "model.gguf"
    assert "model.gguf" in get_cli_error("run", model_path, "Hi")
    model_path.write_bytes(moe_gguf.read_bytes()[:-5000])
    assert "model.gguf" in get_cli_error("run", model_path, "Hi")


@pytest.fixture(scope="module")
def long_running_command(tmp_path_factory):
    model = tiny.build_random_model("granitemoe", max_position_embeddings=100_000)
    model_directory = tiny.save_safetensors(model, tmp_path_factory.mktemp("long_context"))
    return build_cli_command("run", model_directory, "Hi", "--ignore-eos", "--temperature", 5)


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize(("cause", "expected_exit_code"), [("sigint", 130), ("closed_pipe", 141)])
def test_sigint_or_a_closed_pipe_exits_without_a_message(long_running_command, cause, expected_exit_code):
    # In a background job, the child would inherit SIG_IGN.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(long_running_command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous_handler)
    with process:
        process.stdout.read(10)
        if cause == "sigint":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(30) == expected_exit_code
        assert [line for line in process.stderr if not line.startswith(b"Compiling")] == []


def test_escape_sequences_are_replaced_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_stream(["a\x1b[2J\tb\n", "\x9b"])
    assert capsys.readouterr().out == "a\ufffd[2J\tb\n\ufffd\n"


def test_engine_imports_neither_torch_nor_transformers(moe_gguf):
    script = f"import overspill, sys; overspill.LLM({str(moe_gguf)!r}).chat('Hi', max_tokens=2); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert {"torch", "transformers", "numpy"}.intersection(result.stdout.split()) == {"numpy"}
