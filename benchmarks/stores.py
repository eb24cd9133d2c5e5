"""Measures packed stores and the transformers integration under memory caps. Prints Markdown."""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import peer
from cgroups import run_cold
from huggingface_hub import snapshot_download
from prompts import QUESTIONS, format_chat
from runner import OVERSPILL_COMMAND, Case, CaseRunner, create_parser, print_header, print_row, run_overspill

from overspill.platform import count_usable_cores

HF_CAP_MIB = 1400
TUNING_CAP_MIB = 2048
TUNING_TEXT = (
    "The harbour of Quillmouth is lit by eleven green lamps, which its keeper, Oda Renwick, trims every Thursday."
)
# Prints the decode tokens/s and the peak MiB. The streamer's first `put` is the prompt.
GENERATE_SCRIPT = """
import json, sys, time, transformers
from overspill.platform import get_peak_resident_bytes

directory, prompt = sys.argv[1:3]
token_count = int(sys.argv[3])
{load_statement}
times_s = []

class TimingStreamer(transformers.generation.BaseStreamer):
    def put(self, token_ids):
        times_s.append(time.perf_counter())

    def end(self):
        pass

inputs = transformers.AutoTokenizer.from_pretrained(directory)(prompt, return_tensors="pt")
model.generate(
    **inputs, min_new_tokens=token_count, max_new_tokens=token_count, do_sample=False, streamer=TimingStreamer()
)
print(json.dumps([(token_count - 1) / (times_s[-1] - times_s[1]), get_peak_resident_bytes() >> 20]))
"""
LOAD_WITH_OVERSPILL = f"import overspill.hf; model = overspill.hf.from_pretrained(directory, memory='{HF_CAP_MIB}MiB')"
LOAD_WITH_ACCELERATE = (
    "model = transformers.AutoModelForCausalLM.from_pretrained("
    "directory, device_map='auto', max_memory={{'cpu': '{mib}MiB'}}, offload_folder={offload_directory!r})"
)


def run_timed(command: list[object], model_path: Path, cap_mib: int | None) -> tuple[str, float]:
    """Return the command's output and its seconds."""
    start_s = time.perf_counter()
    process = run_cold(command, model_path, cap_mib)
    if process.returncode:
        sys.exit(process.stderr or f"status {process.returncode}")
    return process.stdout, time.perf_counter() - start_s


def measure_encryption(work_directory: Path) -> None:
    runner = CaseRunner(Case("decode", "wide-Q4_K_M", 0.5), work_directory.parent, count_usable_cores(), 64)
    key_file = work_directory / "key"
    run_timed([*OVERSPILL_COMMAND, "keygen", key_file], runner.model_path, None)
    variants = {"Checkpoint": (runner.model_path, [])}
    pack_cells = {"Checkpoint": ""}
    for name, flags in (("Plain store", []), ("Encrypted store", ["--key-file", key_file])):
        command = [*OVERSPILL_COMMAND, "pack", runner.model_path, work_directory / name, "--memory", "256MiB", *flags]
        _, pack_s = run_timed(command, runner.model_path, 256)
        pack_cells[name] = f"{pack_s:.1f} s"
        variants[name] = (work_directory / name, flags)

    speeds: dict[str, list[float]] = {name: [] for name in variants}
    for question in QUESTIONS * 2:
        for name, (path, flags) in variants.items():
            output = run_overspill(
                path, runner.cap_mib, format_chat(question), "--max-tokens", runner.max_tokens, *flags
            )
            speeds[name].append(output["decode_tok_s"])
    print_header("wide-Q4_K_M", "Packing under 256 MiB", "Tokens/s at the 50% cap", "Relative to the plain store")
    for name in variants:
        speed = median(speeds[name])
        print_row(name, pack_cells[name], f"{speed:.1f}", f"{speed / median(speeds['Plain store']):.0%}")


def compare_with_accelerate(work_directory: Path) -> None:
    granite = Path(snapshot_download(peer.GRANITE))

    def measure_decode(load_statement: str, question: str, token_count: int) -> list[float]:
        """Return the tokens/s and the peak MiB, or zeros if the cap killed the process."""
        script = GENERATE_SCRIPT.format(load_statement=load_statement)
        command = [sys.executable, "-c", script, granite, format_chat(question), token_count]
        process = run_cold(command, granite, HF_CAP_MIB)
        if process.returncode:
            print(process.stderr[-500:], file=sys.stderr)
            return [0, 0]
        return json.loads(process.stdout)

    choices = [LOAD_WITH_ACCELERATE.format(mib=mib, offload_directory=str(work_directory)) for mib in (300, 700)]
    best_choice = max(choices, key=lambda choice: measure_decode(choice, QUESTIONS[0], 4)[0])
    runs = [
        (measure_decode(best_choice, question, 8)[0], *measure_decode(LOAD_WITH_OVERSPILL, question, 64))
        for question in QUESTIONS
    ]
    accelerate_speed, our_speed, peak_mib = map(median, zip(*runs, strict=True))
    print(
        f"\nUnder {HF_CAP_MIB} MiB: overspill.hf {our_speed:.1f} tokens/s (peak {peak_mib} MiB), "
        f"accelerate {accelerate_speed:.2f}."
    )


def measure_fine_tuning(work_directory: Path) -> None:
    granite = Path(snapshot_download(peer.GRANITE))
    store = work_directory / "tuned"
    run_timed([*OVERSPILL_COMMAND, "pack", granite, store], granite, None)
    text_path = work_directory / "text"
    text_path.write_text(TUNING_TEXT)
    example = Path(__file__).parents[1] / "examples" / "fine_tune.py"
    log, duration_s = run_timed([sys.executable, example, store, text_path, "--steps", 4], store, TUNING_CAP_MIB)
    print(f"\nFine-tuning under {TUNING_CAP_MIB} MiB took {duration_s:.0f} s: {'; '.join(log.splitlines())}")
    completion, _ = run_timed(
        [*OVERSPILL_COMMAND, "run", store, TUNING_TEXT[:35], "--raw", "--max-tokens", 24], store, None
    )
    print(completion)


SECTIONS = {"encryption": measure_encryption, "transformers": compare_with_accelerate, "tuning": measure_fine_tuning}


def main() -> None:
    arguments = create_parser(__doc__).parse_args()
    for name, measure in SECTIONS.items():
        if re.search(arguments.only, name):
            with tempfile.TemporaryDirectory(dir=arguments.directory) as work_directory:
                measure(Path(work_directory))


if __name__ == "__main__":
    main()
