"""Times a GPU's decode with a drafter of simulated acceptance, and without. It needs no network.

python benchmarks/gpu_speculation.py MODEL.gguf

Each case prints one line of JSON. Its first pair of speeds includes recording a graph for each step size.
"""

import json
import sys
from functools import partial

from gpu import DECODE_PROMPT, DECODE_TOKENS, GPU_OPTIONS, compute_quarter_budget, run_in_process
from speculation import measure_speeds

from overspill.builder.model_loader import plan_model


def main() -> None:
    (model_path,) = sys.argv[1:]
    plan = run_in_process(partial(plan_model, model_path, **GPU_OPTIONS))
    for name, gpu_memory in (("resident", None), ("quarter", compute_quarter_budget(plan))):
        options = GPU_OPTIONS | {"speculative": "auto", "gpu_memory": gpu_memory}
        measure = partial(measure_speeds, "simulated", [DECODE_PROMPT] * 3, DECODE_TOKENS // 2, model_path, **options)
        print(f"{name}: {json.dumps(run_in_process(measure))}", flush=True)


if __name__ == "__main__":
    main()
