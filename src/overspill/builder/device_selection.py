"""Implements `--device`. `auto` selects a GPU only if both budgets suffice and the GPU passes a self-test."""

import contextlib
import hashlib
import importlib.util
import os
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from overspill.backends.cpu.jit.build_id import compute_build_id
from overspill.budget.free_memory import resolve_memory_budget
from overspill.budget.optional_drafter import is_drafter_affordable
from overspill.budget.reserve import CUDA_CONTEXT_BYTES, CUDA_LIBRARY_BYTES, compute_host_reserve
from overspill.builder.draft_loader import DraftModel, describe_omitted_head
from overspill.builder.engine_builder import CpuEngineBuilder, EngineBuilder, GpuEngineBuilder, Notify
from overspill.builder.gpu_self_test import run_gpu_self_test
from overspill.checkpoint.types import get_file_signatures
from overspill.config.load import LoadOptions
from overspill.errors import BudgetError, CheckpointError, DeviceError, OverspillError, UnsupportedError
from overspill.models.decoder import Decoder
from overspill.paths import get_cache_directory
from overspill.sizes import GIB, format_size, parse_size
from overspill.storage.weight_source import WeightSource

if TYPE_CHECKING:
    from overspill.backends.cuda.device import Device

_CUDA_EXTRA_HINT = "the cuda extra: pip install 'overspill[cuda]'"
_NVIDIA_SMI_TIMEOUT_S = 20


class DeviceSelector:
    """Creates the `EngineBuilder` for the selected device.

    With `--device auto`, a `BudgetError` or `DeviceError` on the GPU makes this and all later calls use the CPU. With
    `--device cuda`, the error is raised.
    """

    def __init__(self, options: LoadOptions, notify: Notify, cleanup: ExitStack, transfer_page_count: int = 0) -> None:
        """`transfer_page_count` KV pages are added to the host reserve, for transfers between cluster workers."""
        self._options = options
        self._notify = notify
        self._cleanup = cleanup
        self._transfer_page_count = transfer_page_count
        self._host_budget_bytes = resolve_memory_budget(options.memory)
        self._device: Device | None = None
        self._library_bytes = 0  # CUDA's libraries stay loaded after a fallback to the CPU.
        self._should_try_gpu = options.device == "cuda" or (options.device == "auto" and self._detect_gpu())

    def create_builder(
        self,
        model: Decoder,
        weight_source: WeightSource,
        draft: DraftModel | None = None,
        *,
        check_budgets: bool = True,
    ) -> EngineBuilder:
        """Return a builder, using only the checkpoint's headers. With `check_budgets`, its `create_plan` succeeds."""
        if draft and draft.is_optional:  # It does not affect the choice of the device.
            builder = self.create_builder(model, weight_source, check_budgets=check_budgets)
            return self._try_add_drafter(builder, draft)
        page_bytes = sum(spec.block_bytes for spec in model.kv_cache_specs)
        options = replace(self._options, reserve=self._options.reserve_bytes + self._transfer_page_count * page_bytes)
        if self._should_try_gpu:
            try:
                gpu_builder = self._create_gpu_builder(model, weight_source, options, draft)
                if check_budgets or options.device == "auto":
                    gpu_builder.create_plan()
                return gpu_builder
            except (BudgetError, DeviceError) as error:
                self._fall_back_to_cpu(error)
        cpu_builder = CpuEngineBuilder(
            model, weight_source, options, self._host_budget_bytes, self._library_bytes, draft
        )
        if check_budgets:
            cpu_builder.create_plan()
        return cpu_builder

    def create_compiled_builder(
        self, model: Decoder, weight_source: WeightSource, draft: DraftModel | None = None
    ) -> EngineBuilder:
        """Return a builder that is ready for `start_engine`. With `--device auto`, a GPU has passed the self-test."""
        builder = self.create_builder(model, weight_source, draft)
        if isinstance(builder, GpuEngineBuilder):
            try:
                if not self._compile_gpu_kernels(builder):
                    return self.create_compiled_builder(model, weight_source)
                if self._options.device == "auto":
                    self._run_self_test_once(builder)
                return builder
            except (BudgetError, DeviceError) as error:
                self._fall_back_to_cpu(error)
                builder = self.create_builder(model, weight_source, draft)
        builder.compile_kernels(self._notify)
        return builder

    def _compile_gpu_kernels(self, builder: GpuEngineBuilder) -> bool:
        """Return False, in place of raising `DeviceError`, if the cause may be an optional drafter."""
        try:
            builder.compile_kernels(self._notify)
        except DeviceError as error:
            if not builder.has_optional_drafter:
                raise
            self._notify(describe_omitted_head(error))
            return False
        return True

    def _try_add_drafter(self, builder: EngineBuilder, draft: DraftModel) -> EngineBuilder:
        """Return a builder like `builder` that has the drafter, or else `builder` itself, with a message."""
        arguments = builder.model, builder.weight_source, builder.options, self._host_budget_bytes
        new_builder: EngineBuilder
        try:
            if isinstance(builder, GpuEngineBuilder):
                new_builder = GpuEngineBuilder(*arguments, builder.device, builder.gpu_budget_bytes, draft)
            else:
                new_builder = CpuEngineBuilder(*arguments, self._library_bytes, draft)
        except (CheckpointError, UnsupportedError) as error:
            self._notify(describe_omitted_head(error))
            return builder
        with contextlib.suppress(BudgetError):
            expert_totals = builder.expert_memory.total_bytes, new_builder.expert_memory.total_bytes
            if is_drafter_affordable(builder.create_plan(), new_builder.create_plan(), *expert_totals):
                return new_builder
        self._notify(describe_omitted_head("the memory budget is tight; --speculative mtp loads it in any case"))
        return builder

    def _detect_gpu(self) -> bool:
        """Return whether a GPU is usable. It asks nvidia-smi, because loading CUDA would consume the host budget."""
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        nvidia_smi = None if is_hidden else shutil.which("nvidia-smi")
        if not nvidia_smi:
            if self._options.gpu_memory:
                self._notify("There is no NVIDIA GPU here, so --gpu-memory has no effect")
            return False
        if not _has_cuda_extra():
            self._suggest_cuda_extra(nvidia_smi)
            return False
        return _is_gpu_listed(nvidia_smi)

    def _suggest_cuda_extra(self, nvidia_smi: str) -> None:
        """Notify once per cache directory, and whenever the user has passed `--gpu-memory`."""
        marker_path = get_cache_directory(self._options.cache_dir) / "gpu" / "extra-suggested"
        if (self._options.gpu_memory or not marker_path.exists()) and _is_gpu_listed(nvidia_smi):
            self._notify(f"This machine has an NVIDIA GPU. To use it, install {_CUDA_EXTRA_HINT}")
            _create_marker_file(marker_path)

    def _create_gpu_builder(
        self, model: Decoder, weight_source: WeightSource, options: LoadOptions, draft: DraftModel | None
    ) -> GpuEngineBuilder:
        if not self._device:
            if not _has_cuda_extra():
                raise DeviceError(f"--device cuda needs {_CUDA_EXTRA_HINT}")
            if options.device == "auto":
                self._check_fallback_budget(model, weight_source, options, draft)
            self._device = self._open_device()
        gpu_budget_bytes = _resolve_gpu_budget(options.gpu_memory, self._device, self._notify)
        return GpuEngineBuilder(
            model, weight_source, options, self._host_budget_bytes, self._device, gpu_budget_bytes, draft
        )

    def _open_device(self) -> "Device":
        self._library_bytes = CUDA_LIBRARY_BYTES
        try:
            from overspill.backends.cuda.backend import open_device

            device = open_device()
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"the GPU's libraries do not load: {error}") from error
        self._cleanup.callback(device.close)
        return device

    def _check_fallback_budget(
        self, model: Decoder, weight_source: WeightSource, options: LoadOptions, draft: DraftModel | None
    ) -> None:
        """Raise `BudgetError` if CUDA's libraries, which cannot be unloaded, would leave too little for the CPU."""
        cpu_builder = CpuEngineBuilder(model, weight_source, options, self._host_budget_bytes, draft=draft)
        required_bytes = cpu_builder.planner.compute_min_budget(cpu_builder.pinned_experts)
        if required_bytes > self._host_budget_bytes:  # The CPU cannot run the model anyway, so no fallback is lost.
            required_bytes = compute_host_reserve(options, model.vocab_size, cpu_builder.expert_memory).reserve_bytes
        required_bytes += CUDA_LIBRARY_BYTES
        if self._host_budget_bytes < required_bytes:
            raise BudgetError(f"trying the GPU needs --memory of {format_size(required_bytes)}")

    def _fall_back_to_cpu(self, error: OverspillError) -> None:
        if self._options.device == "cuda":
            raise error
        self._should_try_gpu = False
        message = f"Using the CPU, because {error}"
        if self._library_bytes:
            message += ". Pass --device cpu to save the memory of the GPU's libraries"
        self._notify(message)

    def _run_self_test_once(self, builder: GpuEngineBuilder) -> None:
        """Skip the self-test if it has passed before with the same GPU, model files and Overspill source."""
        configuration = (
            builder.get_numerics_id(),
            compute_build_id(),
            get_file_signatures(builder.weight_source.files),
        )
        marker_name = hashlib.sha256(repr(configuration).encode()).hexdigest()[:32]
        marker_path = builder.cache_dir / "gpu" / marker_name
        if marker_path.exists():
            return
        self._notify("Running the GPU self-test; later starts skip it")
        run_gpu_self_test(builder)
        _create_marker_file(marker_path)


def _resolve_gpu_budget(gpu_memory: str | int | None, device: "Device", notify: Notify) -> int:
    """Return the `--gpu-memory` option in bytes, limited to what is free. The default leaves a margin for displays."""
    free_bytes, total_bytes = device.get_memory_info()
    # The budget includes the driver's context, a part of which is already allocated and so is not in `free_bytes`.
    available_bytes = free_bytes + CUDA_CONTEXT_BYTES // 4
    if gpu_memory is None:
        margin_bytes = min(max(total_bytes // 16, GIB // 2), GIB)
        return max(available_bytes - margin_bytes, 0)
    requested_bytes = parse_size(gpu_memory, total_bytes)
    if requested_bytes > available_bytes:
        notify(
            f"--gpu-memory is {format_size(requested_bytes)}, "
            f"but the GPU has only {format_size(available_bytes)} available: using that"
        )
    return min(requested_bytes, available_bytes)


def _has_cuda_extra() -> bool:
    return all(importlib.util.find_spec(package) for package in ("triton", "cuda"))


def _is_gpu_listed(nvidia_smi: str) -> bool:
    try:
        process = subprocess.run([nvidia_smi, "-L"], capture_output=True, timeout=_NVIDIA_SMI_TIMEOUT_S, check=True)
    except (OSError, subprocess.SubprocessError):
        return False
    return process.stdout.startswith(b"GPU")


def _create_marker_file(path: Path) -> None:
    """A failure is ignored, since a missing marker only repeats a message or the self-test."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch()
