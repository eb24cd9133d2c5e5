"""Compiles models' GPU kernels at real widths, and reports register spills. It needs no GPU, and prints Markdown."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import header_model
import peer
from runner import create_parser, print_header, print_row

from overspill.backends.cuda.backend import CudaBackend
from overspill.backends.cuda.compiler import compile_kernel, get_stack_bytes
from overspill.backends.cuda.interpreter_device import InterpreterDevice
from overspill.backends.cuda.kernels.kernel_spec import CudaKernelSpec
from overspill.builder.engine_builder import GpuEngineBuilder
from overspill.config.load import LoadOptions
from overspill.models.registry import build_model, check_config
from overspill.packed_store import open_model
from overspill.platform import count_usable_cores

CAPABILITIES = (86, 89, 90, 120)


def measure_spill(capability: int, kernel: CudaKernelSpec) -> int:
    stack_bytes = get_stack_bytes(compile_kernel(kernel, capability).cubin)
    if stack_bytes:
        print(f"sm_{capability}: {stack_bytes} bytes in {kernel.function.__name__} {kernel.settings}", file=sys.stderr)
    return stack_bytes


def record_kernels(model_path: Path) -> tuple[CudaBackend, int]:
    """Return a back end after its dry runs, and the model's layer count."""
    checkpoint, weight_source = open_model(model_path, None, check_config, print)
    model = build_model(checkpoint)
    builder = GpuEngineBuilder(model, weight_source, LoadOptions(), 0, InterpreterDevice(), 0)
    return builder.cuda, len(model.experts_by_layer)


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="checkpoints, or dumps of GGUF headers (.json.gz)")
    arguments = parser.parse_args()
    capabilities = [capability for capability in CAPABILITIES if re.search(arguments.only, f"sm_{capability}")]
    titles = (f"Spilling on sm_{capability} (most bytes)" for capability in capabilities)
    print_header("Model", "Launches for a token (for a layer)", "Kernels", *titles)
    for path in arguments.models:
        model_path = path
        if path.name.endswith(".json.gz"):
            vocab_path = peer.download_source(arguments.directory) / "models/ggml-vocab-qwen2.gguf"
            model_path = header_model.write_model(path, vocab_path, arguments.directory / "sparse", is_sparse=True)
        backend, layer_count = record_kernels(model_path)
        cells = []
        for capability in capabilities:
            with ThreadPoolExecutor(count_usable_cores()) as executor:
                spills = list(executor.map(partial(measure_spill, capability), backend.kernels))
            cells.append(f"{sum(map(bool, spills))} ({max(spills)})")
        launch_count = backend.decode_kernel_count
        print_row(path.name, f"{launch_count} ({launch_count // layer_count})", len(backend.kernels), *cells)


if __name__ == "__main__":
    main()
