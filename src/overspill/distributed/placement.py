"""Creates the worker actors, and divides each machine's memory and cores among them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from overspill.config.load import LoadOptions
from overspill.distributed.kv_receiver import TRANSFER_RESERVE_BYTES
from overspill.distributed.machine_budget import MachineLayout
from overspill.distributed.messages import NodeResources, WorkerActor, WorkerConfig
from overspill.distributed.worker import Worker
from overspill.errors import DeviceError, OverspillError
from overspill.paths import expand_user_path, find_local_path
from overspill.sizes import MIB

_RAY_LIBRARY_BYTES = 128 * MIB  # Ray's own memory in each worker process.
_CPUS_PER_ACTOR = 0.01  # Nominal, so that Ray's accounting never blocks a worker. `threads` limits the real use.
_PLACEMENT_TIMEOUT_S = 60
_PATH_OPTION_NAMES = ("chat_template", "cache_dir", "key_file", "trace")


@dataclass(frozen=True, kw_only=True)
class ClusterConfig:
    """The cluster that `overspill serve` was asked for. Worker indices start with the decode workers."""

    model: str
    load_kwargs: Mapping[str, Any]  # Fields of `LoadOptions`. `memory` is the budget of each machine.
    prefill_worker_count: int
    decode_worker_count: int
    is_local_ray: bool  # Whether this process started Ray, instead of joining a cluster.
    progress_timeout_s: float  # --patience

    @property
    def worker_count(self) -> int:
        return self.prefill_worker_count + self.decode_worker_count

    @property
    def load_options(self) -> LoadOptions:
        return LoadOptions.from_dict(self.load_kwargs)

    def is_prefill_worker(self, worker_index: int) -> bool:
        return worker_index >= self.decode_worker_count

    def get_worker_name(self, worker_index: int) -> str:
        if self.is_prefill_worker(worker_index):
            return f"prefill-{worker_index - self.decode_worker_count}"
        return f"decode-{worker_index}"


def should_use_gpus(config: ClusterConfig, notify: Callable[[str], None]) -> bool:
    """Return whether each worker gets a GPU. KV is compatible only within one device type, so it is all or none."""
    device = config.load_options.device
    if device == "cpu":
        return False
    gpu_count = int(ray.cluster_resources().get("GPU", 0))
    if gpu_count >= config.worker_count:
        return True
    requirement = f"a GPU for each of the {config.worker_count} workers"
    if device == "cuda":
        raise DeviceError(f"--device cuda needs {requirement}, but the Ray cluster has {gpu_count}")
    if gpu_count:
        notify(f"Using the CPU, because there is not {requirement}")
    return False


def create_actors(config: ClusterConfig, *, use_gpus: bool) -> list[WorkerActor]:
    """Spread the actors over the nodes. Ray restarts a dead actor on the same node, unless that node is gone."""
    gpus_per_actor = int(use_gpus)
    group = placement_group([{"CPU": _CPUS_PER_ACTOR, "GPU": gpus_per_actor}] * config.worker_count, "SPREAD")
    if not group.wait(_PLACEMENT_TIMEOUT_S):
        raise OverspillError(
            f"Ray could not place {config.worker_count} workers within {_PLACEMENT_TIMEOUT_S} s: "
            "free some of its CPUs or GPUs"
        )
    environment = {}
    if config.is_local_ray:  # `init_ray` gave Ray's processes a temporary home directory. Workers need the user's.
        environment = {name: os.environ[name] for name in ("HOME", "USERPROFILE") if name in os.environ}
    actor_class: Any = ray.remote(num_cpus=_CPUS_PER_ACTOR, num_gpus=gpus_per_actor, max_restarts=-1)(Worker)
    actors = []
    for bundle_index in range(config.worker_count):
        strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
        actors.append(actor_class.options(scheduling_strategy=strategy).remote(environment))
    return actors


def build_worker_configs(
    config: ClusterConfig, actors: Sequence[WorkerActor], nodes: Sequence[NodeResources], *, use_gpus: bool
) -> list[WorkerConfig]:
    """Return a configuration per actor. `nodes[i]` describes the machine of `actors[i]`.

    The workers on one machine get equal shares of its memory budget and its cores.
    """
    options = config.load_options
    model = str(find_local_path(config.model) or config.model)  # Absolute: workers have another working directory.
    server_node_id = ray.get_runtime_context().get_node_id()
    worker_configs = []
    for worker_index, node in enumerate(nodes):
        # An automatic budget follows free memory, so the workers on one machine may report different values.
        reported_budgets = [other.budget_bytes for other in nodes if other.node_id == node.node_id]
        layout = MachineLayout(
            worker_count=len(reported_budgets),
            has_server=node.node_id == server_node_id,
            has_local_ray=config.is_local_ray,
        )
        load_kwargs = _build_role_kwargs(config, worker_index, use_gpus=use_gpus)
        load_kwargs["memory"] = layout.compute_worker_bytes(min(reported_budgets))
        load_kwargs["reserve"] = _RAY_LIBRARY_BYTES + TRANSFER_RESERVE_BYTES + options.reserve_bytes
        load_kwargs["threads"] = options.threads or max(node.core_count // layout.worker_count, 1)
        is_prefill_worker = config.is_prefill_worker(worker_index)
        worker_config = WorkerConfig(
            model=model,
            load_kwargs=load_kwargs,
            is_prefill_worker=is_prefill_worker,
            prefill_actors=[] if is_prefill_worker else actors[config.decode_worker_count :],
            progress_timeout_s=config.progress_timeout_s,
            min_free_bytes=node.min_free_bytes,
            machine_layout=layout,
        )
        worker_configs.append(worker_config)
    return worker_configs


def _build_role_kwargs(config: ClusterConfig, worker_index: int, *, use_gpus: bool) -> dict[str, Any]:
    """Return the user's load options, with the changes for this worker that do not depend on its machine."""
    load_kwargs = dict(config.load_kwargs)
    for name in _PATH_OPTION_NAMES:  # Absolute: workers have another working directory.
        if load_kwargs.get(name):
            load_kwargs[name] = expand_user_path(load_kwargs[name]).absolute()
    if draft_model := load_kwargs.get("draft_model"):  # It may be a Hub id instead of a path.
        load_kwargs["draft_model"] = str(find_local_path(os.fspath(draft_model)) or draft_model)
    if not use_gpus:
        load_kwargs |= {"device": "cpu", "gpu_memory": None}
    if worker_index > 0:  # Only one process may write the trace file.
        load_kwargs["trace"] = None
    if config.is_prefill_worker(worker_index):
        # It computes only the part of a prompt that precedes any token eviction. A context that fits only because of
        # eviction would not fit here.
        if config.load_options.kv_budget:
            load_kwargs["context"] = None
        load_kwargs |= {"kv_budget": None, "kv_policy": None}
        load_kwargs |= {"speculative": "off", "draft_model": None}  # It never decodes.
    return load_kwargs
