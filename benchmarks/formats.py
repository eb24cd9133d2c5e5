"""Compares each weight format's speed and perplexity with llama.cpp, with everything in RAM. Prints Markdown."""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import peer
from runner import create_parser, load_llm, print_header, print_row

from overspill import LLM
from overspill.backends.quantization.registry import WEIGHT_FORMATS
from overspill.backends.specs.matmul import PACKED_FP4
from overspill.platform import count_usable_cores

# llama-quantize cannot write the FP4 formats with global scales, and the others need a model that was trained for them.
EXCLUDED_FORMATS = PACKED_FP4, "NVFP4", "Q1_0", "TQ1_0", "TQ2_0"
GGUF_QUANT_FORMATS = [
    name for name, spec in WEIGHT_FORMATS.items() if spec.is_quantized and name not in EXCLUDED_FORMATS
]
PEER_FLAG_CHOICES = "-fa on", "-fa off", "-fa on --no-repack", "-fa off --no-repack"
PROMPT_CHARACTERS = 1100  # About 250 tokens.
DECODE_TOKENS = 64
WINDOW_TOKENS = 512


def run_peer(arguments: argparse.Namespace, program_name: str, *flags: object) -> str:
    program = peer.build_program(arguments.directory, program_name)
    command = [program, "-t", arguments.threads, "-c", WINDOW_TOKENS, "--no-escape", *flags]
    process = subprocess.run(list(map(str, command)), input="", capture_output=True, errors="replace", check=True)
    return process.stdout + process.stderr


def compare_speeds(arguments: argparse.Namespace, model_path: Path, llm: LLM) -> list[str]:
    """Return table cells with medians over three prompts. llama.cpp gets its best flags for each phase."""
    peer_speeds = np.zeros((3, len(PEER_FLAG_CHOICES), 2))  # [prompt, flags, decode or prefill]
    our_speeds = np.zeros((3, 2))
    for prompt_index in range(3):
        prompt = peer.PYTHON_MANUAL[prompt_index * 50_000 :][:PROMPT_CHARACTERS]
        common_flags = "-m", model_path, "-p", prompt, "-n", DECODE_TOKENS, "--temp", 0, "--ignore-eos", "-no-cnv"
        for choice_index, flags in enumerate(PEER_FLAG_CHOICES):
            log = run_peer(arguments, "llama-completion", *common_flags, *flags.split())
            peer_speeds[prompt_index, choice_index] = [peer.parse_speed(log, phase) for phase in ("decode", "prefill")]
        reply = llm.generate(prompt, max_tokens=DECODE_TOKENS, temperature=0, ignore_eos=True)
        our_speeds[prompt_index] = [reply.decode_tok_s, reply.prefill_tok_s]

    cells = []
    for peer_speed, our_speed in zip(np.median(peer_speeds, 0).max(0), np.median(our_speeds, 0), strict=True):
        cells += [f"{peer_speed:.0f}", f"{our_speed:.0f}", f"**{our_speed / peer_speed:.2f}x**"]
    return cells


def compare_perplexity(arguments: argparse.Namespace, model_path: Path, llm: LLM) -> list[str]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        text_path = Path(temporary_directory, "text")
        text_path.write_text(peer.PYTHON_MANUAL[:50_000], "utf-8")
        log = run_peer(arguments, "llama-perplexity", "-m", model_path, "-f", text_path, "--chunks", arguments.windows)
    peer_perplexity = float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])
    our_perplexity = llm.perplexity(peer.PYTHON_MANUAL, max_tokens=WINDOW_TOKENS * arguments.windows).perplexity
    return [f"{peer_perplexity:.2f}", f"{our_perplexity / peer_perplexity - 1:+.2%}"]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--windows", type=int, default=4, help="perplexity windows of 512 tokens; 0 skips perplexity")
    arguments = parser.parse_args()
    speed_titles = "Decode: llama.cpp", "Ours", "Ratio", "Prefill: llama.cpp", "Ours", "Ratio"
    print_header("Format", *speed_titles, "Perplexity: llama.cpp", "Ours")
    for format_name in filter(re.compile(arguments.only).search, GGUF_QUANT_FORMATS):
        model_path = peer.build_single_format_model(arguments.directory, format_name)
        with load_llm(model_path, threads=arguments.threads) as llm:
            perplexity_cells = compare_perplexity(arguments, model_path, llm) if arguments.windows else ["", ""]
            print_row(format_name, *compare_speeds(arguments, model_path, llm), *perplexity_cells)


if __name__ == "__main__":
    main()
