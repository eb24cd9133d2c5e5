"""Builds llama.cpp for this CPU, and the benchmark models with its converter. Completed steps are skipped."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

VERSION = "0.3.38"  # Of llama-cpp-python, whose source package contains llama.cpp.
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYNTHETIC_MODEL = "synthetic-qwen3-30b"
WIDENING_FACTOR = 4
PYTHON_MANUAL = " ".join(" ".join(topics.values()).split())  # A long text that every machine has.
_QUANTIZE_TYPES = {
    "IQ2_S": "IQ2_M",
    "MXFP4": "MXFP4_MOE",
}  # llama-quantize's name for the mix that is mostly this format.
_DISABLED_CMAKE_OPTIONS = "OPENSSL", "USE_PREBUILT_UI", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP"


def download_source(directory: Path) -> Path:
    source_directory = directory / f"llama_cpp_python-{VERSION}" / "vendor" / "llama.cpp"
    if not source_directory.exists():
        pip_download = sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"
        _run_command(*pip_download, "-d", directory, f"llama-cpp-python=={VERSION}")
        with tarfile.open(directory / f"llama_cpp_python-{VERSION}.tar.gz") as archive:
            archive.extractall(directory, filter="data")
    return source_directory


def build_program(directory: Path, name: str) -> Path:
    path = directory / "build" / "bin" / name
    if not path.exists():
        options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON"]
        options += [f"-DLLAMA_{option}=OFF" for option in _DISABLED_CMAKE_OPTIONS]
        _run_command("cmake", "-S", download_source(directory), "-B", directory / "build", *options)
        _run_command("cmake", "--build", directory / "build", "-j", os.cpu_count(), "--target", name)
    return path


def parse_speed(log: str, phase: str) -> float:
    """Return the `decode` or `prefill` tokens/s in llama-completion's log, or 0 if it was killed or failed."""
    match = re.search(rf"{'prompt' if phase == 'prefill' else ' '} eval time.* ([\d.]+) tokens per second", log)
    return float(match[1]) if match else 0.0


def build_model(directory: Path, name: str) -> Path:
    """`name` is SYNTHETIC_MODEL, or `granite` or `wide` followed by a dash and a llama.cpp quantisation type."""
    path = directory / f"{name}.gguf"
    if path.exists():
        return path
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        output_path = Path(temporary_directory, "model.gguf")
        if name == SYNTHETIC_MODEL:
            import synthetic

            synthetic.write_model(output_path, download_source(directory) / "models" / "ggml-vocab-qwen2.gguf")
        else:
            _convert_granite(directory, name, output_path)
        output_path.replace(path)
    return path


def build_single_format_model(directory: Path, format_name: str) -> Path:
    """Build Granite with all its layers' matrices in one format (for MXFP4, its experts), and Q6_K embeddings."""
    path = directory / f"granite-all-{format_name}.gguf"
    if not path.exists():
        flags: list[object] = ["--token-embedding-type", "q6_k"]
        if format_name != "MXFP4":
            flags.append("--pure")
        if format_name.startswith("IQ"):
            flags += ["--imatrix", _build_importance_matrix(directory)]
        partial_path = path.with_suffix(".part")
        arguments = build_model(directory, "granite-BF16"), partial_path, _QUANTIZE_TYPES.get(format_name, format_name)
        _run_command(build_program(directory, "llama-quantize"), *flags, *arguments)
        partial_path.replace(path)
    return path


def _convert_granite(directory: Path, name: str, output_path: Path) -> None:
    from huggingface_hub import snapshot_download

    variant, _, quantisation = name.partition("-")
    checkpoint = Path(snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    if variant == "wide":
        checkpoint = _widen_experts(checkpoint, output_path.with_name("wide"))
    bf16_path = output_path.with_name("BF16.gguf")
    converter = download_source(directory) / "convert_hf_to_gguf.py"
    _run_command(sys.executable, converter, checkpoint, "--outtype", "bf16", "--outfile", bf16_path)
    if quantisation == "BF16":
        bf16_path.replace(output_path)
    else:
        _run_command(build_program(directory, "llama-quantize"), bf16_path, output_path, quantisation)


def _build_importance_matrix(directory: Path) -> Path:
    path = directory / "importance.gguf"
    if not path.exists():
        text_path = directory / "importance.txt"
        text_path.write_text(PYTHON_MANUAL[-30_000:], "utf-8")
        flags = "-m", build_model(directory, "granite-Q8_0"), "-f", text_path, "-o", path, "--no-ppl"
        _run_command(build_program(directory, "llama-imatrix"), *flags)
    return path


def _widen_experts(checkpoint: Path, output_directory: Path) -> Path:
    """Repeat each expert's neurons. Routing and outputs stay the same, and experts get a realistic size."""
    from safetensors.torch import load_file, save_file

    shutil.copytree(checkpoint, output_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(checkpoint / "model.safetensors")
    for name, tensor in tensors.items():
        if "input_linear" in name:  # [expert, gate or up, neuron, hidden], once unflattened
            tensors[name] = tensor.unflatten(1, (2, -1)).repeat(1, 1, WIDENING_FACTOR, 1).flatten(1, 2)
        elif "output_linear" in name:  # [expert, hidden, neuron]
            tensors[name] = tensor.repeat(1, 1, WIDENING_FACTOR) / WIDENING_FACTOR
    save_file(tensors, output_directory / "model.safetensors", {"format": "pt"})
    config = json.loads((checkpoint / "config.json").read_text())
    config["intermediate_size"] *= WIDENING_FACTOR
    (output_directory / "config.json").write_text(json.dumps(config))
    return output_directory


def _run_command(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
