"""MoE routing kernels: select each token's experts, sort the assignments by expert, and combine the experts' results.

An assignment is one (token, expert) pair, with the index `token * top_k + rank`. An expert index is global: the layer's
`first_expert_index` plus the expert's id within the layer.
"""

import math

from overspill.backends.cpu.jit.ir_builder import F32, I32, I64, Value, Variable
from overspill.backends.cpu.jit.isa import Isa
from overspill.backends.cpu.jit.kernel_spec import TaskBuilder
from overspill.backends.cpu.kernels.activations import sigmoid, softplus
from overspill.backends.specs.moe import ScoreFunction
from overspill.backends.workspace import ROW_ALIGNMENT, get_row_bytes
from overspill.sizes import round_up

# It replaces NaN, and exceeds the -inf of masked lanes. So corrupt weights still select distinct, valid experts.
_MIN_SCORE = -3e38


def get_scratch_bytes(expert_count: int) -> int:
    """Return the thread scratch of `select_experts`: a row of scores, padded to a power of two."""
    return 2 * get_row_bytes(expert_count)


def select_experts(
    task: TaskBuilder,
    token_count: Value,
    tokens_per_task: Value,
    logits: Value,
    topk_indices: Value,
    topk_weights: Value,
    first_expert_index: Value,
    selection_bias: Value,
    expert_scales: Value,
    token_experts: Value,
    token_ids: Value,
    batch_rows: Value,
    *,
    expert_count: int,
    top_k: int,
    score_function: ScoreFunction,
    renormalize: bool,
    scale: float,
    group_count: int,
    top_group_count: int,
    has_bias: bool,
    has_expert_scales: bool,
    expert_id_bytes: int,
) -> None:
    """Write each token's `top_k` experts, by descending score with ties to the lower id. See `RouterConfig`.

    logits                          float32 [token, expert_count]
    topk_indices                    int64 [token, top_k], output: expert indices
    topk_weights                    float32 [token, top_k], output. All are NaN if any of the token's logits is
    selection_bias, expert_scales   float32 [expert_count]
    token_experts                   [token id, top_k] integers of `expert_id_bytes`, which is 0 without hash routing
    token_ids                       int32 [batch row]
    batch_rows                      int32 [token]: each token's row in the batch, or 0 if every row is present

    Hash routing ranks the experts by how often the token's row lists them, so the selected experts are always distinct.
    """
    isa = task.isa
    uses_softmax = score_function == "softmax"
    padded_count = round_up(expert_count, ROW_ALIGNMENT)
    lane_count = 1 << (padded_count - 1).bit_length()  # `reduce` needs a power of two.
    expert_ids = task.make_lane_indices(lane_count)

    def load_expert_row(address: Value) -> Value:
        return address.load(F32, padded_count).shuffle([lane % padded_count for lane in range(lane_count)])

    with task.for_range(*task.get_task_range(token_count, tokens_per_task)) as token:
        token_logits = load_expert_row(logits + token * get_row_bytes(expert_count))
        scores = _compute_scores(isa, token_logits, score_function)
        if expert_id_bytes:
            table_row = token_experts + _load_token_id(token_ids, batch_rows, token) * (top_k * expert_id_bytes)
            multiplicities = _count_expert_ids(table_row, expert_ids, expert_count, top_k, expert_id_bytes)
            task.scratch.store(multiplicities.sum().equals(top_k).select(scores * multiplicities, math.nan))
            scores = multiplicities
        else:
            task.scratch.store(scores)  # The weights come from the scores without the bias.
        if has_bias:
            scores += load_expert_row(selection_bias)
        is_expert = expert_ids < expert_count
        candidates = Variable(is_expert.select((scores > _MIN_SCORE).select(scores, _MIN_SCORE), -math.inf))
        max_score = candidates.value.reduce(Value.max)
        weight_sum = Variable((token_logits * 0.0).sum())  # 0, or NaN if any logit is
        softmax_sum = isa.exp(candidates.value - max_score).sum() if uses_softmax and not renormalize else 1.0
        if top_group_count < group_count:
            is_eligible = _select_top_groups(
                candidates.value, expert_count // group_count, group_count, top_group_count
            )
            candidates.value = is_eligible.select(candidates.value, -math.inf)
        with task.for_range(token * top_k, token * top_k + top_k) as assignment:
            _, best_lane = _pop_max(candidates)
            expert_id = best_lane.to(I64)
            weight = (task.scratch + 4 * expert_id).load(F32)
            if uses_softmax:
                weight = isa.exp(weight - max_score)
            weight_sum.value += weight
            (topk_indices + 8 * assignment).store(first_expert_index + expert_id)
            weight_address = topk_weights + 4 * assignment
            if has_expert_scales:
                weight *= (expert_scales + 4 * expert_id).load(F32)
            weight_address.store(weight)
        # Multiplying by 0 keeps only a NaN.
        denominator = weight_sum.value + 1e-20 if renormalize else weight_sum.value * 0.0 + softmax_sum
        factor = scale / denominator
        with task.for_range(token * top_k, token * top_k + top_k) as assignment:
            (topk_weights + 4 * assignment).store((topk_weights + 4 * assignment).load(F32) * factor)


def sort_by_expert(
    task: TaskBuilder,
    token_count: Value,
    top_k: Value,
    expert_count: Value,
    topk_indices: Value,
    expert_starts: Value,
    sorted_token_indices: Value,
    sorted_rows: Value,
    active_experts: Value,
    first_expert_index: Value,
) -> None:
    """Sort the assignments by expert with a stable counting sort, in a single task. The outputs are:

    expert_starts          int32 [expert_count + 1]: each expert's range of sorted rows
    sorted_token_indices   int32 [sorted row]: the token of each sorted row
    sorted_rows            int32 [token, top_k]: the sorted row of each assignment
    active_experts         int64: the number of experts that have assignments, then their indices in ascending order
    """

    def get_entry_address(table: Value, index: Value) -> Value:
        return table + 4 * index.to(I64)

    def post_increment(address: Value) -> Value:
        previous = address.load(I32)
        address.store(previous + 1)
        return previous

    def increment_cursor(assignment: Value) -> Value:
        expert_id = (topk_indices + 8 * assignment).load(I64) - first_expert_index
        return post_increment(get_entry_address(cursors, expert_id))

    zero = task.make_constant(0, I32)
    # An expert's cursor is first its count, then its start, and finally its stop, which is the next expert's start.
    cursors = expert_starts + 4
    active_experts.store(task.make_constant(0))
    with task.for_range(0, expert_count + 1) as expert_id:
        get_entry_address(expert_starts, expert_id).store(zero)
    with task.for_range(0, token_count * top_k) as assignment:
        increment_cursor(assignment)
    prefix_sum = Variable(zero)
    with task.for_range(0, expert_count) as expert_id:
        assignment_count = get_entry_address(cursors, expert_id).load(I32)
        get_entry_address(cursors, expert_id).store(prefix_sum.value)
        prefix_sum.value += assignment_count
        with task.if_then(assignment_count > 0):
            (active_experts + 8 + 8 * post_increment(active_experts).to(I64)).store(first_expert_index + expert_id)
    with task.for_range(0, token_count) as token, task.for_range(token * top_k, token * top_k + top_k) as assignment:
        sorted_row = increment_cursor(assignment)
        get_entry_address(sorted_rows, assignment).store(sorted_row)
        get_entry_address(sorted_token_indices, sorted_row).store(token.to(I32))


def combine_experts(
    task: TaskBuilder,
    token_count: Value,
    tokens_per_task: Value,
    expert_outputs: Value,
    sorted_rows: Value,
    topk_weights: Value,
    out: Value,
    row_bytes: Value,
    topk_indices: Value,
    biases: Value,
    *,
    top_k: int,
    has_bias: bool,
) -> None:
    """out[token] = the sum over ranks of weight * (expert output + expert bias).

    The sum is in rank order, whatever order the experts ran in. `expert_outputs` is float32 [sorted row, width], and
    `biases` is float32 [expert index, width].
    """
    with (
        task.for_range(*task.get_task_range(token_count, tokens_per_task)) as token,
        task.for_range(0, row_bytes, 4 * ROW_ALIGNMENT) as offset,
    ):
        total = task.make_constant(0, F32, ROW_ALIGNMENT)
        for rank in range(top_k):
            assignment_offset = 4 * (token * top_k + rank)  # in a table of 4-byte entries
            sorted_row = (sorted_rows + assignment_offset).load(I32).to(I64)
            expert_output = (expert_outputs + sorted_row * row_bytes + offset).load(F32, ROW_ALIGNMENT)
            if has_bias:
                expert_index = (topk_indices + 2 * assignment_offset).load(I64)
                expert_output += (biases + expert_index * row_bytes + offset).load(F32, ROW_ALIGNMENT)
            total = task.isa.fma(expert_output, (topk_weights + assignment_offset).load(F32), total)
        (out + token * row_bytes + offset).store(total)


def _compute_scores(isa: Isa, logits: Value, score_function: ScoreFunction) -> Value:
    match score_function:
        case "softmax":
            return logits  # They rank the experts in the same order, so only the selected ones are exponentiated.
        case "sigmoid":
            return sigmoid(isa, logits)
        case "sqrtsoftplus":
            return softplus(isa, logits).call_math("sqrt")


def _load_token_id(token_ids: Value, batch_rows: Value, token: Value) -> Value:
    batch_row = Variable(token)
    with token.builder.if_then(batch_rows > 0):
        batch_row.value = (batch_rows + 4 * token).load(I32).to(I64)
    return (token_ids + 4 * batch_row.value).load(I32).to(I64)


def _count_expert_ids(table_row: Value, expert_ids: Value, expert_count: int, top_k: int, id_bytes: int) -> Value:
    """Return how often each of `expert_ids` occurs in a row of `token_experts`, as floats. Invalid ids do not count."""
    builder = table_row.builder
    counts = Variable(builder.make_constant(0, F32, expert_ids.lane_count))
    with builder.for_range(table_row, table_row + top_k * id_bytes, id_bytes) as address:
        listed_id = address.load(I64) if id_bytes == 8 else address.load(I32).to(I64)
        with builder.if_then((listed_id >= 0) & (listed_id < expert_count)):
            counts.value = expert_ids.equals(listed_id.to(I32)).select(counts.value + 1.0, counts.value)
    return counts.value


def _pop_max(candidates: Variable) -> tuple[Value, Value]:
    """Return the largest value and the lowest lane that has it, and set that lane to -inf."""
    max_value = candidates.value.reduce(Value.max)
    lanes = candidates.value.builder.make_lane_indices(candidates.value.lane_count)
    best_lane = candidates.value.equals(max_value).select(lanes, lanes.lane_count).reduce(Value.min)
    candidates.value = lanes.equals(best_lane).select(-math.inf, candidates.value)
    return max_value, best_lane


def _select_top_groups(scores: Value, group_size: int, group_count: int, top_group_count: int) -> Value:
    """Return a mask of the experts in the best groups. A group's score is the sum of its two highest scores."""
    builder = scores.builder
    lane_count = scores.lane_count
    group_ids = builder.make_constant_vector([lane // group_size for lane in range(lane_count)], I32)
    group_scores = Variable(builder.make_constant(-math.inf, F32, lane_count))  # repeated in each of a group's lanes
    selected_mask = Variable(builder.make_constant(0, I32, lane_count))
    with builder.for_range(0, group_count) as group_id:
        is_in_group = group_ids.equals(group_id.to(I32))
        candidates = Variable(is_in_group.select(scores, -math.inf))
        best_score, _ = _pop_max(candidates)
        second_score, _ = _pop_max(candidates)
        group_scores.value = is_in_group.select((best_score + second_score).max(_MIN_SCORE), group_scores.value)
    with builder.for_range(0, top_group_count):
        _, best_lane = _pop_max(group_scores)
        is_in_group = group_ids.equals(best_lane // group_size)
        remaining_scores = is_in_group.select(-math.inf, group_scores.value)
        updated_mask = selected_mask.value | is_in_group.to(I32)  # True is sign-extended to -1.
        group_scores.value = remaining_scores
        selected_mask.value = updated_mask
    return selected_mask.value < 0
