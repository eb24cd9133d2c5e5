"""MoE routing kernels: select each token's experts, and combine the experts' results.

An assignment is one (token, expert) pair, with the index `token * TOP_K + rank`. An expert index is global: the layer's
`first_expert_index` plus the expert's id within the layer.
"""

import triton.language as tl

from overspill.backends.cuda.kernels.activations import sigmoid, softplus
from overspill.backends.cuda.kernels.admission import PLAN_REQUEST_COUNT, admit_misses
from overspill.backends.cuda.kernels.elementwise import store_normalized, store_result
from overspill.backends.cuda.kernels.expert_requests import post_request, wait_for_reply
from overspill.backends.cuda.kernels.kernel_spec import (
    device_function,
    get_float_pointer,
    get_pointer,
    kernel,
    wait_for_previous_kernel,
)
from overspill.backends.workspace import ROW_ALIGNMENT

_GATE_ROW_STRIDE = tl.constexpr(ROW_ALIGNMENT)  # Of a buffer with one value for each token.
# It replaces NaN, and exceeds the score of masked lanes. So corrupt weights still select distinct, valid experts.
_MIN_SCORE = tl.constexpr(-3e38)
_MASKED = tl.constexpr(float("-inf"))
_NAN_BITS = tl.constexpr(0x7FC00000)  # Triton rejects a NaN global, which never equals its own earlier value.


@device_function
def _find_max(scores: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's largest score, and the lowest of `ids` that has it, both as [row, 1]."""
    max_score = tl.max(scores, 1)[:, None]
    return max_score, tl.min(tl.where(scores == max_score, ids, 1 << 30), 1)[:, None]


@device_function
def _mask_to_top_groups(
    scores: tl.tensor, group_ids: tl.tensor, GROUP_COUNT: tl.constexpr, TOP_GROUP_COUNT: tl.constexpr
) -> tl.tensor:
    """Mask the scores of all experts outside the best groups. A group's score is the sum of its two highest scores."""
    expert_ids = tl.arange(0, scores.shape[1])[None, :]
    group_scores = tl.full(scores.shape, _MASKED, tl.float32)  # repeated in each of a group's lanes
    for group_id in range(GROUP_COUNT):
        member_scores = tl.where(group_ids == group_id, scores, _MASKED)
        best_score, best_id = _find_max(member_scores, expert_ids)
        top_two_sum = best_score + tl.max(tl.where(expert_ids == best_id, _MASKED, member_scores), 1)[:, None]
        group_scores = tl.where(group_ids == group_id, tl.maximum(top_two_sum, _MIN_SCORE), group_scores)
    for _ in range(TOP_GROUP_COUNT):  # A selected group is marked by masking its group score.
        group_scores = tl.where(group_ids == _find_max(group_scores, group_ids)[1], _MASKED, group_scores)
    return tl.where(group_scores == _MASKED, scores, _MASKED)


@device_function
def _load_token_ids(token_ids: tl.tensor, batch_rows: tl.tensor, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    batch_row = token
    if batch_rows != 0:
        batch_row = tl.load(get_pointer(batch_rows, tl.int32) + token, mask, 0).to(tl.int64)
    return tl.load(get_pointer(token_ids, tl.int32) + batch_row, mask, 0).to(tl.int64)


@device_function
def _count_expert_ids(
    token_experts: tl.tensor, token_id: tl.tensor, expert_ids: tl.tensor, TOP_K: tl.constexpr, ID_BYTES: tl.constexpr
) -> tl.tensor:
    """Return how often each of `expert_ids` occurs in each token's row of `token_experts`, as [token, expert]."""
    table = get_pointer(token_experts, tl.int64) if ID_BYTES == 8 else get_pointer(token_experts, tl.int32)
    counts = tl.full((token_id.shape[0], expert_ids.shape[1]), 0, tl.float32)
    for rank in range(TOP_K):
        counts += (tl.load(table + token_id * TOP_K + rank) == expert_ids).to(tl.float32)
    return counts


@kernel
def select_experts(
    token_count: tl.int64,
    logits: tl.int64,
    topk_indices: tl.int64,
    topk_weights: tl.int64,
    first_expert_index: tl.int64,
    selection_bias: tl.int64,
    expert_scales: tl.int64,
    token_experts: tl.int64,
    token_ids: tl.int64,
    batch_rows: tl.int64,
    slot_addresses: tl.int64,
    host_slots: tl.int64,
    last_accesses: tl.int64,
    victim_queue: tl.int64,
    access_plan: tl.int64,
    cpu_share: tl.int64,
    mailbox: tl.int64,
    request: tl.int64,
    request_number: tl.int64,
    host_inputs: tl.int64,
    inputs: tl.int64,
    input_stride: tl.int64,
    input_width: tl.int64,
    predictions: tl.int64,
    prediction_count: tl.int64,
    ADMITS: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE_FUNCTION: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_COUNT: tl.constexpr,
    TOP_GROUP_COUNT: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_EXPERT_SCALES: tl.constexpr,
    EXPERT_ID_BYTES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """Write each token's `TOP_K` experts, by descending score with ties to the lower id. See `RouterConfig`.

    `WIDTH` is the number of experts. Programs take tiles of complete rows round-robin.

    logits                          float32 [token, WIDTH]
    topk_indices                    int64 [token, TOP_K], output: expert indices
    topk_weights                    float32 [token, TOP_K], output. All are NaN if any of the token's logits is
    selection_bias, expert_scales   float32 [WIDTH]

    `token_experts`, `token_ids` and `batch_rows` are for hash routing, as in `cpu/kernels/routing.py`.

    With `ADMITS`, the grid is one program, which also runs `admit_misses`, and `post_request` unless `mailbox` is 0.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    for first_token in range(tl.program_id(0) * TILE_ROWS, token_count.to(tl.int32), tl.num_programs(0) * TILE_ROWS):
        token = (first_token + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
        expert_ids = tl.arange(0, TILE_COLUMNS)[None, :]
        is_expert = expert_ids < WIDTH
        token_logits = tl.load(
            get_float_pointer(logits) + token * ROW_STRIDE + expert_ids, (token < token_count) & is_expert, 0
        )
        scores = token_logits
        if SCORE_FUNCTION == "sigmoid":
            scores = sigmoid(token_logits)
        if SCORE_FUNCTION == "sqrtsoftplus":
            scores = tl.sqrt(softplus(token_logits))
        candidates = scores
        if EXPERT_ID_BYTES > 0:
            token_id = _load_token_ids(token_ids, batch_rows, token, token < token_count)
            multiplicities = _count_expert_ids(token_experts, token_id, expert_ids, TOP_K, EXPERT_ID_BYTES)
            candidates = tl.where(is_expert, multiplicities, 0.0)
            nans = tl.full(scores.shape, _NAN_BITS, tl.int32).to(tl.float32, bitcast=True)
            scores = tl.where(tl.sum(candidates, 1)[:, None] == TOP_K, scores * candidates, nans)
        if HAS_BIAS:
            candidates += tl.load(get_float_pointer(selection_bias) + expert_ids, is_expert, 0)
        candidates = tl.where(is_expert, tl.where(candidates > _MIN_SCORE, candidates, _MIN_SCORE), _MASKED)
        if SCORE_FUNCTION == "softmax":
            scores = tl.exp(candidates - tl.max(candidates, 1)[:, None])
        if TOP_GROUP_COUNT < GROUP_COUNT:
            candidates = _mask_to_top_groups(
                candidates, expert_ids // (WIDTH // GROUP_COUNT), GROUP_COUNT, TOP_GROUP_COUNT
            )
        ranks = tl.full(candidates.shape, TOP_K, tl.int32)  # TOP_K means not selected.
        for rank in range(TOP_K):
            is_selected = expert_ids == _find_max(candidates, expert_ids)[1]
            candidates = tl.where(is_selected, _MASKED, candidates)
            ranks = tl.where(is_selected, rank, ranks)
        denominator = tl.sum(token_logits * 0, 1)[:, None]  # 0, or NaN if any logit is
        if RENORMALIZE:
            denominator += tl.sum(tl.where(ranks < TOP_K, scores, 0.0), 1)[:, None] + 1e-20
        else:
            denominator += tl.sum(scores, 1)[:, None] if SCORE_FUNCTION == "softmax" else 1.0
        if HAS_EXPERT_SCALES:
            scores *= tl.load(get_float_pointer(expert_scales) + expert_ids, is_expert, 0)
        assignment = token * TOP_K + ranks
        mask = (token < token_count) & (ranks < TOP_K)
        tl.store(get_pointer(topk_indices, tl.int64) + assignment, first_expert_index + expert_ids, mask)
        tl.store(get_float_pointer(topk_weights) + assignment, scores * SCALE / denominator, mask)
        if ADMITS:
            tl.store(
                get_pointer(last_accesses, tl.int64) + first_expert_index + expert_ids + 0 * token, topk_indices, mask
            )
    if ADMITS:
        tables = (
            get_pointer(slot_addresses, tl.int64),
            get_pointer(host_slots, tl.int64),
            get_pointer(last_accesses, tl.int64),
            get_pointer(victim_queue, tl.int64),
            get_pointer(access_plan, tl.int64),
        )
        is_requested = admit_misses(tables, topk_indices, first_expert_index, cpu_share, WIDTH, TILE_COLUMNS)
        if mailbox != 0:
            destination = mailbox, request, request_number, host_inputs
            routing = first_expert_index, topk_indices, token_count * TOP_K, predictions, prediction_count
            post_request(
                tables, destination, routing, (inputs, token_count, input_stride, input_width), is_requested, WIDTH
            )


@kernel
def combine_experts(
    token_count: tl.int64,
    expert_outputs: tl.int64,
    topk_weights: tl.int64,
    out: tl.int64,
    topk_indices: tl.int64,
    biases: tl.int64,
    first_expert_index: tl.int64,
    access_plan: tl.int64,
    slot_addresses: tl.int64,
    mailbox: tl.int64,
    request_number: tl.int64,
    max_poll_count: tl.int64,
    cpu_rows: tl.int64,
    cpu_outputs: tl.int64,
    shared_output: tl.int64,
    shared_gate_logits: tl.int64,
    norm_out: tl.int64,
    norm_weight: tl.int64,
    encoded_norm_out: tl.int64,
    residual: tl.int64,
    residual_scale: tl.int64,
    TOP_K: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_CPU_RESULTS: tl.constexpr,
    HAS_NORM: tl.constexpr,
    EPSILON: tl.constexpr,
    SCALE: tl.constexpr,
    HAS_WEIGHT: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    ENCODING: tl.constexpr,
    ENCODED_ROW_BYTES: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """out[token] = the sum, in rank order, of weight * (expert output + expert bias).

    The grid is (token tiles, column tiles). `expert_outputs` is [assignment, WIDTH], and `biases` is [expert id,
    WIDTH]. For `residual`, see `store_result`.

    With `HAS_CPU_RESULTS`, an expert whose entry in `slot_addresses` is 0 runs on the CPU, and the reply has its output
    in row `cpu_rows[assignment]` (int32) of `cpu_outputs`.

    Unless its address is 0, `shared_output` is added last, times the sigmoid of `shared_gate_logits` unless that is 0.

    With `HAS_NORM`, a tile has complete rows, and the launch also does the work of `rms_norm` on the updated residual.
    """
    wait_for_previous_kernel(DEPENDENT_LAUNCH)
    token = (tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    token_mask = token < token_count
    mask = token_mask & (column < WIDTH)
    if HAS_CPU_RESULTS:  # noqa: SIM102 (the outer condition is evaluated at compile time)
        if tl.load(get_pointer(access_plan, tl.int64) + PLAN_REQUEST_COUNT) > 0:
            wait_for_reply(mailbox, request_number, max_poll_count)
    total = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for rank in tl.static_range(TOP_K):
        assignment = token * TOP_K + rank
        output = tl.load(get_float_pointer(expert_outputs) + assignment * ROW_STRIDE + column, mask, 0)
        expert_index = tl.load(get_pointer(topk_indices, tl.int64) + assignment, token_mask, 0)
        if HAS_CPU_RESULTS:
            is_on_cpu = tl.load(get_pointer(slot_addresses, tl.int64) + expert_index, token_mask, 1) == 0
            cpu_row = tl.load(get_pointer(cpu_rows, tl.int32) + assignment, is_on_cpu, 0, volatile=True)
            is_on_cpu &= (cpu_row >= 0) & (cpu_row < token_count * TOP_K)  # A step that has stopped has no reply.
            cpu_pointers = get_float_pointer(cpu_outputs) + cpu_row * ROW_STRIDE + column
            output = tl.load(cpu_pointers, mask & is_on_cpu, output, volatile=True)
        if HAS_BIAS:
            output += tl.load(get_float_pointer(biases) + (expert_index - first_expert_index) * WIDTH + column, mask, 0)
        total += output * tl.load(get_float_pointer(topk_weights) + assignment, token_mask, 0)
    if shared_output != 0:
        shared = tl.load(get_float_pointer(shared_output) + token * ROW_STRIDE + column, mask, 0)
        if shared_gate_logits != 0:
            shared *= sigmoid(tl.load(get_float_pointer(shared_gate_logits) + token * _GATE_ROW_STRIDE, token_mask, 0))
        total += shared
    store_result(total, out, token * ROW_STRIDE + column, mask, residual, residual_scale)
    if HAS_NORM:
        tl.debug_barrier()  # Another thread may have written the residual that this one reads.
        values = tl.load(get_float_pointer(residual) + token * ROW_STRIDE + column, mask, 0)
        addresses = norm_out, norm_weight, encoded_norm_out
        store_normalized(
            values,
            token,
            token_mask,
            addresses,
            EPSILON,
            SCALE,
            HAS_WEIGHT,
            WEIGHT_OFFSET,
            ENCODING,
            ENCODED_ROW_BYTES,
            ROW_STRIDE,
            WIDTH,
        )
