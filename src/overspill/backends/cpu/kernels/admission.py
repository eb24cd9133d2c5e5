"""Expert admission: looks one layer's experts up, gives each miss a victim's slot, and chooses what to prefetch.

The kernel only decides, from logical state, and appends each decision to a list of `SlotLoad`s that `expert_reads`
performs. So the engine and `replay` run the same code. It must run alone: every earlier expert kernel has finished.

The victim is the evictable expert with the highest score. The policy gives each expert one score for each of the first
three `Status`es before the step, so an expert's rank changes when its layer runs, without a call into Python.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from overspill.backends.cpu.jit.ir_builder import I8, Value, Variable
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.jit.records import ArrayField, ArrayView, Field, Record

NO_EXPERT = -1
STALE = -2  # As a layer's `victim`: a status or a slot has changed since the last search.
ACCURACY_ONE = 1 << 16  # Accuracies are fixed-point numbers.
MAX_PREDICTION_RANKS = 32  # Later ranks share the last one's accuracy.
# The latest outcome moves its rank's accuracy by 1/64 of the error, and its layer's offset by 1/16.
_RANK_ACCURACY_SHIFT = 6
_LAYER_ACCURACY_SHIFT = 4
_MIN_KEY = -(1 << 63)
_LAST_RESORT_KEY = -0x7FF0000000000000  # `_get_sort_key` of -inf


class Status(IntEnum):
    """An expert's status in the current step."""

    PENDING = 0  # Its layer has not run.
    UNUSED = 1
    USED = 2
    PREDICTED = 3  # It is evicted only if nothing else can be.
    CURRENT = 4  # The current access uses it, so it cannot be evicted.
    PREFETCHED = 5  # It cannot be evicted until its layer runs.


class LoadState(IntEnum):
    DEMANDED = 0
    PREDICTED = 1
    CANCELLED = 2  # A misprediction. Its slot is free, or belongs to a later load.


class SlotLoad(Record):
    expert_index = Field()
    slot = Field()
    state = Field()


class PoolState(Record):
    """The slots that a group of layers share."""

    free_bytes = Field()
    free_slots = ArrayField()  # A stack.
    free_count = Field()
    prefetch_allowance = Field()  # How many more slots unconfirmed prefetches may hold.


class Layer(Record):
    first_expert_index = Field()
    stop_expert_index = Field()
    slot_bytes = Field()
    pool = Field()
    victim = Field()  # Its best victim, `NO_EXPERT` or `STALE`.
    victim_key = Field()
    accuracy_offset = Field()  # Some layers' routing is much harder to predict than others'.


class AdmissionState(Record):
    expert_count = Field()
    layer_count = Field()
    layers = Field()
    # By expert index.
    slots = ArrayField()  # 0 for an absent expert.
    is_pinned = ArrayField(I8)
    statuses = ArrayField(I8)
    tie_breaks = ArrayField()  # Of equal scores, the lowest is evicted.
    load_indices = ArrayField()  # Into `loads`, or `NO_EXPERT` if this step did not load the expert.
    prediction_ranks = ArrayField(I8)  # 1 + the rank at which an absent expert is predicted, or 0.
    scores = Field()  # float64 [status, expert index], or 0 if every expert is resident.
    # By rank: how often predictions of absent experts have been right, whether or not they were prefetched.
    accuracies = ArrayField()
    min_accuracy = Field()  # For a prefetch.
    # The step's logs. Access i used `used_experts[access_bounds[i] : access_bounds[i + 1]]`.
    used_experts = ArrayField()
    access_bounds = ArrayField()
    access_count = Field()
    loads = Field()
    load_count = Field()
    victims = ArrayField()
    victim_count = Field()
    miss_count = Field()  # It includes `prefetch_hit_count`.
    prefetch_count = Field()
    prefetch_hit_count = Field()
    previous_layer = Field()  # 0 before the first access.


def admit_experts(
    task: TaskBuilder,
    state_address: Value,
    layer_address: Value,
    active_experts: Value,
    predicted_layer_address: Value,
    predictions: Value,
    token_count: Value,
    top_k: Value,
) -> None:
    """Log one access, and make its experts resident. A miss for which there is no victim stays absent.

    active_experts   int64: a count, followed by that many expert indices
    predictions      int64 [token_count, top_k]: the expert indices that a later layer will probably use. `token_count`
                     is 0 if there are none, and negative items are skipped
    """
    admission = _Admission(task, AdmissionState(state_address))
    layer = Layer(layer_address)
    admission.log_access(ArrayView(active_experts))
    with task.if_then(admission.state.scores > 0):
        admission.begin_access(layer)
        predicted_layer = Layer(predicted_layer_address)
        with _for_each_prediction(task, predictions, token_count, top_k) as (expert_index, _):
            admission.protect_expert(predicted_layer, expert_index)
        with admission.for_each_used_expert() as expert_index:
            admission.demand_expert(layer, expert_index)
        with _for_each_prediction(task, predictions, token_count, top_k) as (expert_index, rank):
            admission.consider_prefetch(predicted_layer, expert_index, rank)


@contextmanager
def _for_each_prediction(
    task: TaskBuilder, predictions: Value, token_count: Value, top_k: Value
) -> Iterator[tuple[Value, Value]]:
    """Yield each expert index and its rank, with every token's most likely expert first."""
    with task.for_range(0, top_k) as rank, task.for_range(0, token_count) as token:
        expert_index = ArrayView(predictions)[token * top_k + rank]
        with task.if_then(expert_index >= 0):
            yield expert_index, rank.min(MAX_PREDICTION_RANKS - 1)


class _Admission:
    """Emits the parts of `admit_experts`."""

    def __init__(self, task: TaskBuilder, state: AdmissionState) -> None:
        self.state = state
        self._task = task
        self._slots = state.slots
        self._statuses = state.statuses

    def log_access(self, active_experts: ArrayView) -> None:
        state = self.state
        start = state.access_bounds[state.access_count]
        with self._task.for_range(0, active_experts[0]) as index:
            state.used_experts[start + index] = active_experts[1 + index]
        state.access_count += 1
        state.access_bounds[state.access_count] = start + active_experts[0]

    @contextmanager
    def for_each_used_expert(self, accesses_ago: int = 0) -> Iterator[Value]:
        state = self.state
        access_index = state.access_count - (1 + accesses_ago)
        with self._task.for_range(state.access_bounds[access_index], state.access_bounds[access_index + 1]) as index:
            yield state.used_experts[index]

    def begin_access(self, layer: Layer) -> None:
        """Update the statuses of this layer and the previous one, and settle the predictions for this one."""
        task = self._task
        state = self.state
        statuses = self._statuses
        with task.if_then(state.previous_layer > 0):
            Layer(state.previous_layer).victim = STALE
            with self.for_each_used_expert(accesses_ago=1) as expert_index:
                statuses[expert_index] = Status.USED
        state.previous_layer = layer.address
        layer.victim = STALE
        with self.for_each_used_expert() as expert_index:
            statuses[expert_index] = Status.CURRENT

        prediction_ranks = state.prediction_ranks
        with task.for_range(layer.first_expert_index, layer.stop_expert_index) as expert_index:
            status = statuses[expert_index]
            is_current = status.equals(Status.CURRENT)
            statuses[expert_index] = (is_current | status.equals(Status.USED)).select(status, Status.UNUSED)
            with task.if_then(prediction_ranks[expert_index] > 0):
                rank = prediction_ranks[expert_index] - 1
                error = is_current.select(ACCURACY_ONE, 0) - self._get_accuracy(layer, rank)
                state.accuracies[rank] += error.shift_right_signed(_RANK_ACCURACY_SHIFT)
                layer.accuracy_offset += error.shift_right_signed(_LAYER_ACCURACY_SHIFT)
                prediction_ranks[expert_index] = 0
                with task.if_then(status.equals(Status.PREFETCHED)):
                    self._get_load(expert_index).state = LoadState.CANCELLED
                    PoolState(layer.pool).prefetch_allowance += 1
                    self._free_slot(layer, expert_index)

    def protect_expert(self, layer: Layer, expert_index: Value) -> None:
        with self._task.if_then(self._statuses[expert_index] < Status.PREDICTED):
            self._statuses[expert_index] = Status.PREDICTED
            layer.victim = STALE

    def demand_expert(self, layer: Layer, expert_index: Value) -> None:
        task = self._task
        state = self.state
        with task.if_then(state.load_indices[expert_index] >= 0):
            load = self._get_load(expert_index)
            with task.if_then(load.state.equals(LoadState.PREDICTED)):
                load.state = LoadState.DEMANDED
                PoolState(layer.pool).prefetch_allowance += 1
                state.prefetch_hit_count += 1
                state.miss_count += 1
        with task.if_then(self._slots[expert_index].equals(0)):
            state.miss_count += 1
            self._add_load(layer, expert_index, LoadState.DEMANDED, min_victim_key=_LAST_RESORT_KEY)

    def consider_prefetch(self, layer: Layer, expert_index: Value, rank: Value) -> None:
        task = self._task
        state = self.state
        is_new = self._statuses[expert_index].equals(Status.PREDICTED) & state.prediction_ranks[expert_index].equals(0)
        with task.if_then(is_new & self._slots[expert_index].equals(0)):
            state.prediction_ranks[expert_index] = rank + 1
            pool = PoolState(layer.pool)
            with task.if_then((self._get_accuracy(layer, rank) >= state.min_accuracy) & (pool.prefetch_allowance > 0)):
                self._add_load(layer, expert_index, LoadState.PREDICTED, min_victim_key=_LAST_RESORT_KEY + 1)
                with task.if_then(self._slots[expert_index] > 0):
                    self._statuses[expert_index] = Status.PREFETCHED
                    pool.prefetch_allowance -= 1
                    state.prefetch_count += 1

    def _add_load(self, layer: Layer, expert_index: Value, load_state: LoadState, min_victim_key: int) -> None:
        """Evict until the expert fits, and give it a slot. Stop if no victim has at least `min_victim_key`."""
        task = self._task
        state = self.state
        pool = PoolState(layer.pool)
        victim_key = Variable(task.make_constant(min_victim_key))
        with task.while_loop(lambda: (pool.free_bytes < layer.slot_bytes) & (victim_key.value >= min_victim_key)):
            victim_layer, victim_key.value = self._find_victim_layer(pool)
            with task.if_then(victim_key.value >= min_victim_key):
                state.victims[state.victim_count] = victim_layer.victim
                state.victim_count += 1
                self._free_slot(victim_layer, victim_layer.victim)
        with task.if_then(pool.free_bytes >= layer.slot_bytes):
            pool.free_bytes -= layer.slot_bytes
            pool.free_count -= 1
            self._slots[expert_index] = pool.free_slots[pool.free_count]
            state.load_indices[expert_index] = state.load_count
            state.load_count += 1
            load = self._get_load(expert_index)
            load.expert_index = expert_index
            load.slot = self._slots[expert_index]
            load.state = load_state

    def _free_slot(self, layer: Layer, expert_index: Value) -> None:
        pool = PoolState(layer.pool)
        pool.free_slots[pool.free_count] = self._slots[expert_index]
        pool.free_count += 1
        pool.free_bytes += layer.slot_bytes
        self._slots[expert_index] = 0
        self.state.load_indices[expert_index] = NO_EXPERT
        layer.victim = STALE

    def _find_victim_layer(self, pool: PoolState) -> tuple[Layer, Value]:
        """Return the layer of `pool` that has the best victim, and that victim's key, which is `_MIN_KEY` for none."""
        task = self._task
        state = self.state
        best = _BestVictim(task, state)
        best_layer_address = Variable(state.layers)
        with task.for_range(0, state.layer_count) as layer_index:
            layer = Layer.from_array(state.layers, layer_index)
            with task.if_then(layer.pool.equals(pool.address)):
                with task.if_then(layer.victim.equals(STALE)):
                    self._search_layer(layer)
                with task.if_then(layer.victim >= 0), best.if_better(layer.victim, layer.victim_key):
                    best_layer_address.value = layer.address
        return Layer(best_layer_address.value), best.key.value

    def _search_layer(self, layer: Layer) -> None:
        task = self._task
        state = self.state
        best = _BestVictim(task, state)
        is_pinned = state.is_pinned
        scores = ArrayView(state.scores)
        expert_count = state.expert_count
        with task.for_range(layer.first_expert_index, layer.stop_expert_index) as expert_index:
            status = self._statuses[expert_index]
            score_key = _get_sort_key(scores[status.min(Status.USED) * expert_count + expert_index])
            key = (status < Status.PREDICTED).select(score_key, _LAST_RESORT_KEY)
            is_evictable = (self._slots[expert_index] > 0) & (status < Status.CURRENT)
            # One branch that is rarely taken is faster than a branch on residency, which cannot be predicted.
            with (
                task.if_then(is_evictable & is_pinned[expert_index].equals(0) & (key >= best.key.value)),
                best.if_better(expert_index, key),
            ):
                pass
        layer.victim = best.expert_index.value
        layer.victim_key = best.key.value

    def _get_accuracy(self, layer: Layer, rank: Value) -> Value:
        return self.state.accuracies[rank] + layer.accuracy_offset

    def _get_load(self, expert_index: Value) -> SlotLoad:
        return SlotLoad.from_array(self.state.loads, self.state.load_indices[expert_index])


class _BestVictim:
    """The running maximum of a search."""

    def __init__(self, task: TaskBuilder, state: AdmissionState) -> None:
        self.expert_index = Variable(task.make_constant(NO_EXPERT))
        self.key = Variable(task.make_constant(_MIN_KEY))
        self._task = task
        self._tie_breaks = state.tie_breaks

    @contextmanager
    def if_better(self, expert_index: Value, key: Value) -> Iterator[None]:
        """If this expert is the best so far, record it and run the body."""
        wins_tie = self._tie_breaks[expert_index] < self._tie_breaks[self.expert_index.value.max(0)]
        with self._task.if_then((key > self.key.value) | (key.equals(self.key.value) & wins_tie)):
            self.expert_index.value = expert_index
            self.key.value = key
            yield


def _get_sort_key(float_bits: Value) -> Value:
    """Map the bits of a float64 to a signed integer with the same order, in which -0 equals 0."""
    sign = float_bits.shift_right_signed(63)
    return (float_bits ^ (sign >> 1)) - sign
