"""Constructs an engine for the CPU or for a GPU."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, override

from overspill import platform
from overspill.backends.batch_metadata import BatchShape
from overspill.backends.cpu.backend import CpuBackend
from overspill.backends.interface import EvictionConfig, ModelRunner
from overspill.backends.numerics import compute_numerics_id
from overspill.backends.row_tables.table_set import TableSet
from overspill.budget.controller import KvDemand, MemoryController
from overspill.budget.free_memory import compute_min_free_bytes
from overspill.budget.host_tier_controller import GpuResources
from overspill.budget.host_tier_planner import HostTierPlanner
from overspill.budget.offload_advice import OffloadAdvisor
from overspill.budget.plan import MemoryPlan
from overspill.budget.planner import PREFILL_CHUNK_SIZES, MemoryPlanner
from overspill.budget.reserve import CUDA_LIBRARY_BYTES, DeviceReserve, compute_host_reserve, get_gpu_reserve
from overspill.builder.cpu_share import load_cpu_share
from overspill.builder.draft_loader import DraftModel
from overspill.builder.drafter_builder import DrafterBuilder
from overspill.builder.expert_cache_builder import ExpertCacheBuilder
from overspill.builder.step_calibration import StepCalibrator, describe_model_work
from overspill.checkpoint import Checkpoint
from overspill.config.load import LoadOptions
from overspill.engine.core import EngineCore
from overspill.engine.core_thread import EngineThread
from overspill.errors import InputError
from overspill.eviction.policy_loader import load_policy
from overspill.expert_cache.manager import ExpertCache
from overspill.expert_cache.tier_factory import TierMemory
from overspill.kv_cache.factory import create_kv_cache
from overspill.kv_cache.manager import KvCacheManager
from overspill.kv_cache.memory_estimator import KvMemoryEstimator
from overspill.kv_cache.offload.config import OffloadConfig
from overspill.kv_cache.prefix.cache import create_prefix_policy
from overspill.kv_cache.prefix.storage_config import (
    KvStorageConfig,
    create_persistent_storage,
    create_temporary_storage,
    get_swap_quota,
)
from overspill.kv_cache.token_eviction.policies import DEFAULT_TOKEN_POLICY, TOKEN_POLICIES, TokenPolicy
from overspill.memory.arena import Arena
from overspill.models.decoder import Decoder
from overspill.packed_store.reader import PackedStore
from overspill.paths import expand_user_path, get_cache_directory
from overspill.sizes import format_size, parse_size
from overspill.speculation.cost_model import MAX_STEP_TOKENS, ModelWork, StepCostModel
from overspill.speculation.draft_kv import DraftKvSize
from overspill.speculation.drafter import Drafter
from overspill.speculation.ngram_drafter import NgramDrafter
from overspill.speculation.speculator import Speculator
from overspill.storage.combined_source import combine_sources
from overspill.storage.disk_quota import DiskReservation
from overspill.storage.file_digest import get_content_digest
from overspill.storage.keys import compute_keyed_hash
from overspill.storage.weight_source import WeightSource

if TYPE_CHECKING:
    from overspill.backends.cuda.device import Device

_LOGGER = logging.getLogger("overspill")

type Notify = Callable[[str], None]  # Receives a progress message or a warning for the user.


class EngineComponents(NamedTuple):
    engine: EngineThread
    memory_controller: MemoryController
    expert_cache: ExpertCache
    kv_cache: KvCacheManager


class EngineBuilder(ABC):
    """Builds one engine in stages, so that invalid options and budgets are refused before any weight is read.

    1. The constructor and `create_plan` need only the checkpoint's headers.
    2. `compile_kernels` compiles the model's kernels, or loads them from the cache.
    3. `start_engine` allocates memory, loads the resident weights and starts the engine thread.
    """

    backend: ModelRunner[ExpertCache]
    tables: TableSet
    planner: MemoryPlanner  # That of the smallest budget, until `create_plan` has sized a drafter's KV.
    drafter: Drafter | None = None  # `start_engine` sets it.

    def __init__(
        self,
        model: Decoder,
        weight_source: WeightSource,
        options: LoadOptions,
        host_budget_bytes: int,
        gpu_budget_bytes: int | None,
        draft: DraftModel | None,
    ) -> None:
        self.model = model
        self._model_source = weight_source
        if draft and draft.weight_source:
            weight_source = combine_sources(weight_source, draft.weight_source)
        self.weight_source = weight_source  # With the drafter's weights.
        self.drafter_builder = DrafterBuilder(draft, model, options.max_running) if draft else None
        self.has_optional_drafter = draft is not None and draft.is_optional
        self.options = options
        self.host_budget_bytes = host_budget_bytes
        self.cache_dir = get_cache_directory(options.cache_dir)
        self._expert_cache_builder = ExpertCacheBuilder(
            model.experts_by_layer,
            weight_source,
            options,
            model.layer_order,
            self.drafter_builder.experts_by_layer if self.drafter_builder else (),
        )
        self.draft_expert_bytes = self._expert_cache_builder.draft_expert_bytes
        self.expert_index = self._expert_cache_builder.index
        self.expert_memory = self._expert_cache_builder.memory
        self.pinned_experts = self._expert_cache_builder.pinned_experts
        create_prefix_policy(options.prefix_policy)  # Only to refuse an invalid `--prefix-policy` at this stage.
        self._swap_reservation = DiskReservation(get_swap_quota(self.cache_dir, options.disk))
        self.disk_offload_bytes = self._swap_reservation.quota.get_offload_capacity()
        self._kv_estimator = self._create_kv_estimator(gpu_budget_bytes)
        self._min_free_bytes = compute_min_free_bytes(host_budget_bytes)
        self._thread_count = options.threads or platform.count_usable_cores()

    @abstractmethod
    def create_plan(self) -> MemoryPlan:
        """Return the initial plan, or raise `BudgetError` if a budget is too small."""

    @abstractmethod
    def start_engine(self, storage_config: KvStorageConfig, notify: Notify, cleanup: ExitStack) -> EngineComponents:
        """Return a running engine, which `cleanup` stops and frees. Call it once, after `compile_kernels`."""

    @abstractmethod
    def _get_device_bytes(self) -> int:
        """Return the compute device's total memory."""

    def create_offload_advisor(self, planner: MemoryPlanner) -> OffloadAdvisor:
        return OffloadAdvisor(planner, self.options, self._describe_work().weight_bytes, self._get_device_bytes())

    def create_planner(self, budget_bytes: int) -> MemoryPlanner:
        """Return the planner of a start with this budget of the compute device, which sizes a drafter's KV."""
        if self.drafter_builder is None:
            return self._base_planner
        kv_bytes = self.drafter_builder.kv_layout.compute_bytes(self.choose_draft_kv_size(budget_bytes))
        return self._base_planner.add_resident_bytes(kv_bytes)

    def choose_draft_kv_size(self, budget_bytes: int) -> DraftKvSize:
        """There must be a drafter."""
        assert self.drafter_builder
        surplus_bytes = budget_bytes - self._min_planner.compute_min_budget(self.pinned_experts)
        return self.drafter_builder.choose_kv_size(surplus_bytes)

    def compile_kernels(self, notify: Notify) -> None:
        self.backend.compile_kernels(self.cache_dir, notify)

    def get_numerics_id(self) -> str:
        """Return a hash of the arithmetic that computes KV from the weights. Call `compile_kernels` first."""
        return compute_numerics_id(self.backend, self.model.forward, self.model.kv_cache_specs)

    def compute_kv_compatibility_id(self, model_config: object) -> bytes:
        """Return an id that is equal on two machines only if they use the same weights and arithmetic for KV.

        `model_config` is any JSON value that affects the model and is not stored in its weight files.
        """
        if isinstance(self._model_source, PackedStore):
            weights_id = self._model_source.manifest.json_bytes.decode()
        else:
            weights_id = get_content_digest(self._model_source.files, self.cache_dir / "digests")
        description = json.dumps([weights_id, model_config, self.get_numerics_id()], sort_keys=True)
        return compute_keyed_hash(b"", b"identity", description.encode())

    def open_kv_storage(self, checkpoint: Checkpoint) -> KvStorageConfig:
        """Return the prefix cache's disk storage, which outlives the process only with `--persist`."""
        options = self.options
        if not options.persist:
            return create_temporary_storage(self.cache_dir, options.disk)
        key_file = expand_user_path(options.key_file) if options.key_file else None
        return create_persistent_storage(self.cache_dir, options.disk, key_file, checkpoint, self.get_numerics_id())

    def _init_planner(self, reserve: DeviceReserve) -> None:
        """Add any drafter to `backend`, and create the planner for the smallest budget."""
        self.model_tensors = self.backend.resident_tensors
        self._model_resident_bytes = self.backend.resident_bytes
        if self.drafter_builder:
            self.drafter_builder.add_to_backend(self.backend)
        self._base_planner = MemoryPlanner(
            self.options, self.model, self.backend, self.expert_memory, self._kv_estimator, reserve
        )
        self.planner = self._base_planner
        if self.drafter_builder:
            min_kv_bytes = self.drafter_builder.kv_layout.compute_bytes(self.drafter_builder.min_kv_size)
            self.planner = self._base_planner.add_resident_bytes(min_kv_bytes)
        self._min_planner = self.planner

    def _describe_work(self) -> ModelWork:
        return describe_model_work(self.model, self.expert_index, self._model_resident_bytes)

    def _compute_host_reserve(self, library_bytes: int) -> DeviceReserve:
        drafter_bytes = self.drafter_builder.host_reserve_bytes if self.drafter_builder else 0
        return compute_host_reserve(
            self.options, self.model.vocab_size, self.expert_memory, library_bytes + drafter_bytes
        )

    def _create_kv_estimator(self, gpu_budget_bytes: int | None) -> KvMemoryEstimator:
        specs = self.model.kv_cache_specs
        token_policy = _create_token_policy(self.options, self.model)
        offload_capacity_bytes = self.disk_offload_bytes
        if gpu_budget_bytes is not None:
            # A GPU can offload to host memory even with `--disk 0`. `create_plan` sets the actual capacity.
            offload_capacity_bytes = max(offload_capacity_bytes, 1)
        kv_memory_bytes = parse_size(self.options.kv_memory or 0, gpu_budget_bytes or self.host_budget_bytes)
        config = OffloadConfig.from_option(
            self.options.kv_offload, specs, offload_capacity_bytes, kv_memory_bytes, self.model.kv_cache_layer_indices
        )
        return KvMemoryEstimator(specs, config, token_policy, self.model.max_position_embeddings)

    def _get_eviction_config(self) -> EvictionConfig | None:
        policy = self._kv_estimator.token_policy
        return EvictionConfig(policy.shifts_queries, policy.uses_noise) if policy else None

    def _create_kv_cache(
        self, arena: Arena, host_arena: Arena | None, storage_config: KvStorageConfig, cleanup: ExitStack
    ) -> KvCacheManager:
        kv_cache = create_kv_cache(
            estimator=self._kv_estimator,
            arena=arena,
            host_arena=host_arena,
            storage_config=storage_config,
            swap_reservation=self._swap_reservation,
            prefix_policy=self.options.prefix_policy,
            preemption_mode=self.options.recovery,
        )
        cleanup.callback(kv_cache.close)
        return kv_cache

    def _start_engine_thread(
        self, controller: MemoryController, expert_cache: ExpertCache, kv_cache: KvCacheManager, cleanup: ExitStack
    ) -> EngineComponents:
        arena = expert_cache.compute_cache.arena
        host_arena = expert_cache.host_cache.arena
        if self.drafter_builder:
            kv_size = self.choose_draft_kv_size(controller.plan.compute.total_bytes)
            self.drafter = self.drafter_builder.build(self.backend, expert_cache, kv_size, cleanup)
        speculator = self._create_speculator(controller.plan, arena, host_arena)
        if self.options.memory is None:
            controller.monitor_free_memory(self._min_free_bytes)
        controller.set_pins(self.pinned_experts, KvDemand(running_lengths=(), longest_request_tokens=0))
        self._warn_if_drive_limits_context(controller.plan.context_length)
        engine = EngineThread(EngineCore(self.backend, expert_cache, kv_cache, controller, speculator))
        cleanup.callback(engine.close)
        return EngineComponents(engine, controller, expert_cache, kv_cache)

    def _create_speculator(self, plan: MemoryPlan, arena: Arena, host_arena: Arena) -> Speculator | None:
        mode = self.options.speculative
        if mode == "off":
            return None
        drafters: list[Drafter] = [NgramDrafter()] if mode in ("auto", "ngram") else []
        if self.drafter:
            drafters.append(self.drafter)
        step_tokens = self.planner.compute_step_tokens(plan, kv_reserved_bytes=0)
        calibrator = StepCalibrator(
            model=self.model,
            backend=self.backend,
            arena=arena,
            host_arena=host_arena,
            expert_index=self.expert_index,
            weight_source=self.weight_source,
            max_step_tokens=self.planner.compute_verified_tokens(plan, step_tokens, MAX_STEP_TOKENS),
            resident_bytes=self._model_resident_bytes,
        )
        cache_bytes = plan.compute.expert_bytes + (plan.host.expert_bytes if plan.host_tier else 0)
        reads_experts = cache_bytes < self.expert_memory.total_bytes
        calibration = calibrator.load_calibration(self.cache_dir, self._thread_count, reads_experts=reads_experts)
        return Speculator(drafters, StepCostModel(calibration, self._describe_work()))

    def _warn_if_drive_limits_context(self, context_length: int) -> None:
        quota = self._swap_reservation.quota
        requested_length = self.options.context or self.model.max_position_embeddings
        if self.disk_offload_bytes < quota.limit_bytes and context_length < requested_length:
            _LOGGER.warning(
                "The context is %d tokens, because the drive of %s has only %s available for offloaded KV",
                context_length,
                quota.cache_dir,
                format_size(self.disk_offload_bytes),
            )


class CpuEngineBuilder(EngineBuilder):
    backend: CpuBackend

    def __init__(
        self,
        model: Decoder,
        weight_source: WeightSource,
        options: LoadOptions,
        host_budget_bytes: int,
        library_bytes: int = 0,
        draft: DraftModel | None = None,
    ) -> None:
        """`library_bytes` is for CUDA's libraries, if the process loaded them before it fell back to the CPU."""
        super().__init__(model, weight_source, options, host_budget_bytes, None, draft)
        self.backend = CpuBackend(
            model.forward,
            len(model.kv_cache_specs),
            self.expert_index.tables,
            self._thread_count,
            self._get_eviction_config(),
        )
        self.tables = self.backend.tables
        self._init_planner(self._compute_host_reserve(library_bytes))

    @override
    def create_plan(self) -> MemoryPlan:
        is_automatic = self.options.memory is None
        self.planner = self.create_planner(self.host_budget_bytes)
        return self.planner.create_plan(self.host_budget_bytes, self.pinned_experts, is_automatic=is_automatic)

    @override
    def start_engine(self, storage_config: KvStorageConfig, notify: Notify, cleanup: ExitStack) -> EngineComponents:
        plan = self.create_plan()
        arena = Arena(plan.compute.arena_bytes)
        kv_cache = self._create_kv_cache(arena, None, storage_config, cleanup)
        reader = self.weight_source.open_reader()
        expert_cache = self._expert_cache_builder.build(arena, reader, cleanup)
        advisor = self.create_offload_advisor(self.planner)
        controller = MemoryController(
            self.planner, plan, self.backend, arena, expert_cache, kv_cache, self.options, advisor
        )
        self.backend.load(arena, reader, cleanup)
        return self._start_engine_thread(controller, expert_cache, kv_cache, cleanup)

    @override
    def _get_device_bytes(self) -> int:
        return platform.get_total_memory_bytes()


class GpuEngineBuilder(EngineBuilder):
    def __init__(
        self,
        model: Decoder,
        weight_source: WeightSource,
        options: LoadOptions,
        host_budget_bytes: int,
        device: "Device",
        gpu_budget_bytes: int,
        draft: DraftModel | None = None,
    ) -> None:
        from overspill.backends.cuda.backend import CudaBackend

        super().__init__(model, weight_source, options, host_budget_bytes, gpu_budget_bytes, draft)
        self.device = device
        self.gpu_budget_bytes = gpu_budget_bytes
        max_tokens = options.prefill_chunk or PREFILL_CHUNK_SIZES[0]
        max_shape = BatchShape.make_worst_case(max_tokens, min(max_tokens, options.max_running))
        self.cuda = CudaBackend(
            device,
            model.forward,
            len(model.kv_cache_specs),
            self.expert_index.tables,
            self._thread_count,
            self._get_eviction_config(),
            max_shape._replace(logit_count=max_tokens),
        )
        self.backend = self.cuda
        self.tables = self.cuda.tables
        self._init_planner(get_gpu_reserve())
        self.host_planner = HostTierPlanner(
            self._compute_host_reserve(CUDA_LIBRARY_BYTES),
            self.expert_memory,
            self._kv_estimator,
            self.cuda.compute_host_bytes,
            options.max_running,
            self.disk_offload_bytes,
        )

    @override
    def create_plan(self) -> MemoryPlan:
        host_tier = self.host_planner.create_plan(self.host_budget_bytes, is_automatic=self.options.memory is None)
        self._kv_estimator.set_offload_capacity(self.host_planner.compute_offload_capacity(host_tier))
        is_automatic = self.options.gpu_memory is None
        self.planner = self.create_planner(self.gpu_budget_bytes)
        return self.planner.create_plan(
            self.gpu_budget_bytes, self.pinned_experts, host_tier=host_tier, is_automatic=is_automatic
        )

    @override
    def start_engine(self, storage_config: KvStorageConfig, notify: Notify, cleanup: ExitStack) -> EngineComponents:
        from overspill.backends.cuda.allocators import GpuArena, PinnedArena

        plan = self.create_plan()
        gpu_arena = GpuArena(plan.compute.arena_bytes, self.device)
        host_arena = PinnedArena(plan.host.arena_bytes, self.device, notify)
        kv_cache = self._create_kv_cache(gpu_arena, host_arena, storage_config, cleanup)
        reader = self.weight_source.open_reader()
        host_memory = TierMemory(host_arena, self.cuda.host_slot_addresses)
        expert_cache = self._expert_cache_builder.build(gpu_arena, reader, cleanup, host_memory)
        gpu = GpuResources(self.device.name, gpu_arena, host_arena, self.host_planner, notify)
        advisor = self.create_offload_advisor(self.planner)
        controller = MemoryController(
            self.planner, plan, self.backend, gpu_arena, expert_cache, kv_cache, self.options, advisor, gpu
        )
        self.cuda.load(gpu_arena, host_arena, reader, cleanup)
        cleanup.callback(self.device.synchronize)  # No kernel or copy may be running when memory is freed.
        if self.model.top_k and plan.compute.expert_bytes < self.expert_memory.total_bytes:
            self.cuda.set_cpu_share(load_cpu_share(self.cuda, self.cache_dir, self._thread_count))
        return self._start_engine_thread(controller, expert_cache, kv_cache, cleanup)

    @override
    def _get_device_bytes(self) -> int:
        _, total_bytes = self.device.get_memory_info()
        return total_bytes


def _create_token_policy(options: LoadOptions, model: Decoder) -> TokenPolicy | None:
    """Return the token eviction policy, or None if `--kv-budget` is unset or covers the whole context."""
    if not options.kv_budget:
        return None
    if not all(spec.supports_token_eviction for spec in model.kv_cache_specs):
        raise InputError(
            "--kv-budget cannot evict tokens from sparse attention, or from attention with a relative position bias: "
            "use --kv-memory"
        )
    if not any(spec.is_full_attention for spec in model.kv_cache_specs):
        raise InputError("--kv-budget cannot work here: all this model's layers have a sliding window already")
    policy = load_policy(options.kv_policy or DEFAULT_TOKEN_POLICY, TOKEN_POLICIES, TokenPolicy, options.kv_budget)
    context_length = options.context or model.max_position_embeddings
    return policy if policy.budget < context_length else None
