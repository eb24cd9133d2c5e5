"""Startup errors, the default model name, and graceful shutdown of `overspill serve`."""

import signal

from tests.support import tiny
from tests.support.cli import get_cli_error
from tests.support.server import serve_in_subprocess


def test_non_loopback_address_needs_an_api_key(moe_gguf):
    assert "needs a key" in get_cli_error("serve", moe_gguf, "--host", "0.0.0.0")


def test_malformed_api_key_is_not_quoted(moe_gguf):
    assert "secret" not in get_cli_error("serve", moe_gguf, "--api-key", "secret,priority=high")


def test_port_in_use_is_reported(moe_gguf, server):
    assert "cannot listen" in get_cli_error("serve", moe_gguf, "--port", server.port)


def test_sigterm_lets_a_stream_finish_and_persists_its_prefix(moe_gguf, reference_llm, tmp_path, monkeypatch):
    monkeypatch.setenv("OVERSPILL_API_KEY", "first second,priority=1")
    prompt = tiny.make_prompt(100)
    request_kwargs = {"model": "", "prompt": prompt, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
    flags = ["--persist", "--key-file", tmp_path / "key", "--no-log-requests"]
    with serve_in_subprocess(moe_gguf, *flags) as server:
        assert server.http.get("/v1/models").status_code == 401
        stream = server.create_client("second").completions.create(stream=True, n=16, **request_kwargs)
        server.process.send_signal(signal.SIGTERM)
        last_choice_text = "".join(chunk.choices[0].text for chunk in stream if chunk.choices[0].index == 15)
        assert last_choice_text == reference_llm.generate(prompt, max_tokens=400, ignore_eos=True).text
        assert server.process.wait(60) == 0
        assert server.process.stderr.read() == ""
    with serve_in_subprocess(moe_gguf, *flags) as server:
        completion = server.create_client("second").completions.create(**request_kwargs)
        assert completion.model == "moe.gguf"
        assert completion.usage.prompt_tokens_details.cached_tokens == 99


def test_symlinked_model_is_served_under_the_name_of_the_link(moe_gguf, tmp_path):
    link_path = tmp_path / "link.gguf"
    link_path.symlink_to(moe_gguf)
    with serve_in_subprocess(link_path) as server:
        assert server.http.get("/v1/models").json()["data"][0]["id"] == "link.gguf"
