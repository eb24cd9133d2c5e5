"""Compares flags, JSON keys and metrics with tests/public_interface.json.

Many of these names are derived from identifiers, so a rename would change them without any other error. After adding a
public name, add it to the snapshot. Removing one breaks users.
"""

import json
from pathlib import Path

import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

import overspill
from overspill import LLM
from overspill.cli.app import app
from tests.support.cli import run_cli as run_command
from tests.support.server import HELLO, serve_in_thread

SNAPSHOT = json.loads((Path(__file__).parent / "public_interface.json").read_text())


def list_keys(mapping, prefix=""):
    """Return the dotted path of each leaf."""
    keys = []
    for key, value in mapping.items():
        keys += list_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]
    return sorted(keys)


def list_flags(command, path="overspill"):
    """Return each command's name, and each of its flags after that name."""
    flags = [path]
    for parameter in command.params:
        if parameter.param_type_name == "option":
            flags += [f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts)]
    for name, subcommand in getattr(command, "commands", {}).items():
        flags += list_flags(subcommand, f"{path} {name}")
    return sorted(flags)


def run_json_command(*arguments):
    return json.loads(run_command(*arguments, "--json").stdout)


def test_commands_and_flags():
    assert list_flags(typer.main.get_command(app)) == SNAPSHOT["flags"]


@pytest.mark.parametrize("dotted_name", SNAPSHOT["python_names"])
def test_python_name_exists(dotted_name):
    owner = overspill
    for name in dotted_name.split("."):
        assert hasattr(owner, name)
        owner = getattr(owner, name)


def test_run_json_keys(moe_gguf):
    assert list_keys(run_json_command("run", moe_gguf, "Hi", "--max-tokens", 3, "--device", "cpu")) == SNAPSHOT["run"]


def test_plan_json_keys(moe_gguf):
    assert list_keys(run_json_command("plan", moe_gguf, "--device", "cpu")) == SNAPSHOT["plan"]


def test_perplexity_json_keys(moe_gguf, tmp_path):
    text_path = tmp_path / "text"
    text_path.write_text("Some text. " * 9)
    assert list_keys(run_json_command("perplexity", moe_gguf, text_path, "--context", 32)) == SNAPSHOT["perplexity"]


def test_replay_json_keys():
    trace_path = Path(__file__).parent / "data" / "657b0e9" / "trace.jsonl"
    assert list_keys(run_json_command("replay", trace_path, "--capacity", "50%")) == SNAPSHOT["replay"]


def test_expert_layers_keys(reference_llm):
    assert list_keys(reference_llm.expert_layers()[0]) == SNAPSHOT["expert_layers"]


def test_gpu_stats_keys(moe_gguf, gpu):
    with LLM(moe_gguf, device="cuda") as llm:
        assert list_keys(llm.stats()) == SNAPSHOT["gpu_stats"]


def test_metric_names_and_types(moe_gguf):
    with LLM(moe_gguf, device="cpu") as llm, serve_in_thread(llm) as server:
        server.client.chat.completions.create(model="tiny", messages=HELLO, max_tokens=3)
        families = text_string_to_metric_families(server.http.get("/metrics").text)
    assert sorted(f"{family.name} {family.type}" for family in families) == SNAPSHOT["metrics"]
