"""A model with more shards than the limit on open file descriptors."""

import shutil
import subprocess
import sys

import pytest

from overspill import LLM
from tests.support import tiny
from tests.support.cli import build_cli_command

pytestmark = pytest.mark.skipif(not shutil.which("prlimit"), reason="prlimit is not on PATH")
GENERATE_SCRIPT = """
import sys
from overspill import LLM
with LLM(sys.argv[1]) as first_llm, LLM(sys.argv[1]) as second_llm:
    print(second_llm.generate("a", max_tokens=4).logprobs)
"""


@pytest.fixture(scope="module")
def sharded_model(tmp_path_factory):
    model = tiny.build_random_model("mixtral", num_hidden_layers=34, num_local_experts=2, intermediate_size=64)
    model_directory = tiny.save_safetensors(model, tmp_path_factory.mktemp("sharded"), max_shard_size=1)
    assert len(list(model_directory.glob("*.safetensors"))) >= 300
    return model_directory


def run_with_limit(limits, arguments):
    return subprocess.run(["prlimit", f"--nofile={limits}", *arguments], capture_output=True, text=True, check=False)


def test_llm_opens_300_shards_under_a_soft_limit_of_256(sharded_model):
    with LLM(sharded_model) as llm:
        expected_logprobs = llm.generate("a", max_tokens=4).logprobs
    result = run_with_limit("256:", [sys.executable, "-c", GENERATE_SCRIPT, sharded_model])
    assert result.stdout == f"{expected_logprobs}\n", result.stderr


def test_commands_open_300_shards_under_a_soft_limit_of_256(sharded_model, tmp_path):
    for arguments in (["run", sharded_model, "a", "--max-tokens", 1], ["pack", sharded_model, tmp_path / "store"]):
        result = run_with_limit("256:", build_cli_command(*arguments))
        assert result.returncode == 0, result.stderr


def test_a_hard_limit_below_the_shard_count_is_named_in_the_error(sharded_model):
    result = run_with_limit("256", build_cli_command("run", sharded_model, "a"))
    assert result.returncode == 1
    assert result.stderr.endswith("files, so raise the hard limit (ulimit -Hn)\n")
