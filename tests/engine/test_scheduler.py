"""The scheduler's admission, batching and starvation rules, simulated without a model or a KV cache."""

from hypothesis import given
from hypothesis import strategies as st

from overspill.backends.interface import ChunkPhase
from overspill.engine.request import BaseRequest, RequestStatus
from overspill.engine.scheduler import BOOST_TOKENS, INTERACTIVE_PREFILL_TOKENS, MAX_WAIT_STEPS, Scheduler
from overspill.kv_cache.memory_estimator import count_blocks


def count_reserved_blocks(lengths):
    return sum(map(count_blocks, lengths))


class FixedLengthRequest(BaseRequest):
    def __init__(self, prompt_length, reply_length):
        super().__init__([0] * prompt_length, logit_count=1)
        self.final_length = prompt_length + reply_length

    def process_logits(self, logits, end_position, context_length):
        self.token_ids.append(0)
        return "length" if len(self.token_ids) == self.final_length else None


class SimulatedEngine:
    """Drives a scheduler. KV memory is counted in blocks, and a preempted request loses all its KV."""

    def __init__(self, block_count=99, max_running=16):
        self.scheduler = Scheduler(count_reserved_blocks, max_running)
        self.block_count = block_count
        self.unfinished = {}  # By request id.
        self.computed_counts = {}  # Of the running requests, by request id.
        self.preempted_ids = []
        self.last_output = None

    def add_request(self, prompt_length, reply_length, priority=0, is_streaming=False):
        request = FixedLengthRequest(prompt_length, reply_length)
        request.priority = priority
        request.is_streaming = is_streaming
        self.scheduler.add_request(request)
        self.unfinished[request.request_id] = request
        return request.request_id

    def step(self, token_budget=1000):
        """Run one step, and return the computed positions by request id."""
        preempted, started = self.scheduler.admit_requests(self.block_count)
        for request in preempted:
            assert request.status is RequestStatus.PREEMPTED
            self.preempted_ids.append(request.request_id)
            del self.computed_counts[request.request_id]
        for request in started:
            assert request.status is RequestStatus.LOADING_KV
            self.computed_counts[request.request_id] = 0
            self.scheduler.update_progress(request, 0)
        running_lengths = [len(self.unfinished[request_id].token_ids) for request_id in self.computed_counts]
        assert count_reserved_blocks(running_lengths) <= self.block_count

        self.last_output = self.scheduler.schedule_step(token_budget)
        for chunk in self.last_output.chunks:
            self._run_chunk(chunk)
        return self.last_output.positions_by_request_id

    def _run_chunk(self, chunk):
        request, positions, *_ = chunk
        assert positions.start == self.computed_counts[request.request_id] < positions.stop <= len(request.token_ids)
        self.computed_counts[request.request_id] = positions.stop
        finish_reason = request.process_logits(None, positions.stop, None) if chunk.logit_count else None
        self.scheduler.update_progress(request, positions.stop)
        if finish_reason:
            self.scheduler.remove_request(request)
            del self.unfinished[request.request_id]
            del self.computed_counts[request.request_id]


@given(
    arrivals=st.lists(
        st.tuples(st.integers(1, 200), st.integers(1, 56), st.integers(-1, 2), st.booleans()), max_size=24
    ),
    token_budget=st.integers(1, 300),
    block_count=st.integers(4, 40),
    max_running=st.integers(1, 6),
)
def test_every_request_finishes_within_the_limits(arrivals, token_budget, block_count, max_running):
    engine = SimulatedEngine(block_count, max_running)
    while arrivals or engine.unfinished:
        if arrivals:
            engine.add_request(*arrivals.pop())
        token_count = sum(map(len, engine.step(token_budget).values()))
        assert 0 < token_count <= token_budget
        assert len(engine.computed_counts) <= max_running


def test_step_mixes_decode_tokens_with_a_prefill_chunk():
    engine = SimulatedEngine()
    long_id = engine.add_request(100, 5)
    short_id = engine.add_request(1, 5)
    assert engine.step(10) == {short_id: range(1), long_id: range(9)}
    assert [chunk.phase for chunk in engine.last_output.chunks] == [ChunkPhase.DECODE, ChunkPhase.PREFILL]
    assert not engine.last_output.is_decode


def test_one_token_chunk_of_a_longer_prompt_is_prefill():
    engine = SimulatedEngine()
    request_id = engine.add_request(100, 5)
    assert engine.step(1) == {request_id: range(1)}
    assert not engine.last_output.is_decode


def test_high_priority_request_runs_alone_and_preempts_only_the_newest():
    engine = SimulatedEngine(max_running=3)
    decoding_id = engine.add_request(1, 50, priority=5)
    prefilling_id = engine.add_request(3000, 5, priority=5)
    newest_id = engine.add_request(1, 50, priority=5)
    engine.step()
    urgent_id = engine.add_request(20, 5)
    assert engine.step() == {urgent_id: range(20)}
    assert engine.preempted_ids == [newest_id]
    token_counts = {request_id: len(positions) for request_id, positions in engine.step().items()}
    assert token_counts == {urgent_id: 1, decoding_id: 1, prefilling_id: INTERACTIVE_PREFILL_TOKENS}


def test_nothing_is_preempted_for_a_request_that_still_would_not_fit():
    engine = SimulatedEngine(block_count=10)
    running_ids = [engine.add_request(300, 9, priority=0), engine.add_request(10, 9, priority=5)]
    engine.step()
    engine.add_request(400, 9, priority=1)
    assert list(engine.step()) == running_ids
    assert engine.preempted_ids == []


def test_prefill_chunks_are_small_only_beside_a_streaming_request():
    for is_streaming, expected_token_count in ((True, INTERACTIVE_PREFILL_TOKENS), (False, 999)):
        engine = SimulatedEngine()
        engine.add_request(1, 9, is_streaming=is_streaming)
        long_id = engine.add_request(3000, 1)
        assert len(engine.step()[long_id]) == expected_token_count


def test_equal_priorities_do_not_preempt_each_other_for_a_running_slot():
    engine = SimulatedEngine(max_running=1)
    engine.add_request(5, 4 * MAX_WAIT_STEPS)
    engine.add_request(5, 5)
    while engine.unfinished:
        engine.step()
    assert not engine.preempted_ids


def test_low_priorities_finish_under_continuous_high_priority_load_with_a_small_share():
    engine = SimulatedEngine(max_running=1)
    low_priority_ids = {engine.add_request(90, 3 * BOOST_TOKENS, priority) for priority in (7, 10**6)}
    served_ids = []
    while low_priority_ids & engine.unfinished.keys():
        while len(engine.unfinished.keys() - low_priority_ids) < 2:
            engine.add_request(10, 10)
        served_ids += engine.step()
        assert len(served_ids) < 10 * MAX_WAIT_STEPS
    assert sum(request_id in low_priority_ids for request_id in served_ids) < len(served_ids) / 4


def test_lowest_priority_finishes_under_continuous_load_at_two_higher_priorities():
    engine = SimulatedEngine(max_running=1)
    engine.add_request(5, 10**6, priority=0)
    engine.add_request(5, 10**6, priority=5)
    lowest_id = engine.add_request(5, 2 * BOOST_TOKENS, priority=10)
    for _ in range(4 * MAX_WAIT_STEPS):
        engine.step()
    assert lowest_id not in engine.unfinished


def test_boosted_long_prompt_delays_high_priority_requests_only_for_its_boost():
    engine = SimulatedEngine(block_count=999)
    long_id = engine.add_request(30_000, 1, priority=5)
    token_counts = []
    for _ in range(MAX_WAIT_STEPS + 20):
        engine.add_request(10, 1)
        token_counts.append(len(engine.step().get(long_id, ())))
    assert max(token_counts) == INTERACTIVE_PREFILL_TOKENS
    assert sum(token_counts) == 1024
    assert token_counts[-1] == 0


def test_lower_priority_decodes_take_at_most_half_of_a_step():
    engine = SimulatedEngine()
    for _ in range(8):
        engine.add_request(1, 99, priority=5)
    urgent_id = engine.add_request(500, 1)
    assert len(engine.step(8)[urgent_id]) == 4


def test_prompt_that_lacks_kv_memory_is_boosted_past_long_replies_of_equal_priority():
    engine = SimulatedEngine(block_count=40)
    long_reply_ids = {engine.add_request(500, 2000), engine.add_request(500, 2000)}
    engine.step()
    engine.add_request(2128, 1)
    for _ in range(MAX_WAIT_STEPS + 30):
        engine.step()
    assert engine.unfinished.keys() == long_reply_ids
    assert engine.step().keys() <= long_reply_ids
