"""The CPU's ops for routing and routed experts.

An assignment is one token's selection of one expert. Its index is `token * top_k + rank`. Assignments are sorted by
expert before the experts run, so that each expert's outputs are consecutive rows.
"""

from typing import NamedTuple

import numpy as np

from overspill import platform
from overspill.backends.cpu.admission import ADMISSION_KERNEL
from overspill.backends.cpu.expert_launcher import ExpertLauncher, RoutingOutput
from overspill.backends.cpu.graph_builder import CpuGraphBuilder, RoutingPrediction
from overspill.backends.cpu.jit.kernel_spec import CpuKernelSpec
from overspill.backends.cpu.kernels import expert_reads, expert_tasks
from overspill.backends.cpu.kernels import routing as kernels
from overspill.backends.cpu.ops.elementwise import add, apply_gate
from overspill.backends.cpu.ops.matmul import (
    allocate_intermediate,
    choose_rows_per_task,
    get_expert_global_scales,
    make_gated_matmul_kernel,
    make_matmul_kernel,
    prepare_inputs,
    require_matmul_scratch,
)
from overspill.backends.cpu.thread_pool import pack_command
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import Buffer
from overspill.sizes import FLOAT32_BYTES, INT32_BYTES, KIB, ceil_div

# Smaller tasks would spend much of their time on the queue's atomic operations, and on their first cache misses.
_MIN_TASK_WEIGHT_BYTES = 128 * KIB
_SCALES_IN_SLOT = 0  # A routed matmul finds its block scales through the table of offsets.


class ExpertBuffers(NamedTuple):
    """The inputs and outputs of one layer's experts, in host memory."""

    inputs: Buffer  # [token, width]
    expert_indices_address: int  # int64 [assignment]
    outputs_address: int  # float32 [sorted assignment, width], padded like `inputs`, without the down bias.
    output_rows_address: int  # int32 [assignment] the row of the outputs that holds each assignment's result.


class _ExpertMatmul(NamedTuple):
    kernel_address: int
    row_count: int
    matrix_bytes: int
    slot_table_address: int
    starts_address: int
    operands: tuple[int, ...]

    def pack_command(self, expert_indices_address: int, expert_count: int, rows_per_task: int) -> bytes:
        return pack_command(
            self.kernel_address,
            expert_count * ceil_div(self.row_count, rows_per_task),
            False,
            expert_indices_address,
            self.slot_table_address,
            self.starts_address,
            0,  # A routed matmul takes its token counts from the starts.
            self.row_count,
            rows_per_task,
            *self.operands,
        )


def predict_routing(builder: CpuGraphBuilder, moe: MoeSpec, router_logits: Buffer) -> None:
    expert_indices = np.zeros((router_logits.token_count, moe.router.top_k), np.int64)
    builder.retained.append(expert_indices)  # The workspace would not do, since the caller's scope ends first.
    builder.pending_prediction = RoutingPrediction(moe.layer_index, expert_indices.ctypes.data, *expert_indices.shape)
    _select_experts(builder, moe, router_logits, expert_indices.ctypes.data)


def routed_experts(builder: CpuGraphBuilder, moe: MoeSpec, x: Buffer, router_logits: Buffer) -> Buffer:
    assignment_count = x.token_count * moe.router.top_k
    out = builder.allocate_buffer(x.token_count, x.width)
    buffers = ExpertBuffers(
        inputs=x,
        expert_indices_address=builder.allocate(8 * assignment_count),
        outputs_address=builder.allocate(assignment_count * x.row_bytes),
        output_rows_address=builder.allocate(INT32_BYTES * assignment_count),
    )
    weights_address = _select_experts(builder, moe, router_logits, buffers.expert_indices_address)

    if builder.shape.expert_lookup == "admission":
        add_admitted_experts(builder, moe, buffers)
    else:
        launcher = _record_experts(builder, moe, buffers)
        if x.token_count:  # The last layer has no rows if the batch needs no logits.
            builder.add_graph_break(launcher)

    _, _, down_bias_address = _get_bias_addresses(builder, moe)
    builder.add_row_launch(
        CpuKernelSpec.from_function(kernels.combine_experts, top_k=moe.router.top_k, has_bias=moe.biases is not None),
        x.token_count,
        buffers.outputs_address,
        buffers.output_rows_address,
        weights_address,
        out.address,
        out.row_bytes,
        buffers.expert_indices_address,
        down_bias_address,
    )
    return out


def _record_experts(builder: CpuGraphBuilder, moe: MoeSpec, buffers: ExpertBuffers) -> ExpertLauncher:
    """Add the launches that sort the assignments and quantize the inputs, and return the launcher of the experts."""
    routing_output, sorted_tokens_address = _sort_assignments(builder, moe, buffers)
    matmuls = _prepare_matmuls(builder, moe, buffers, routing_output, sorted_tokens_address)
    tokens_per_expert = ceil_div(buffers.inputs.token_count * moe.router.top_k, len(moe.experts))
    thread_count = builder.resources.thread_count

    def build_commands(expert_indices_address: int, expert_count: int) -> bytes:
        commands = b""
        for matmul in matmuls:
            rows_per_task = choose_rows_per_task(
                matmul.row_count, matmul.matrix_bytes, expert_count, tokens_per_expert, thread_count
            )
            commands += matmul.pack_command(expert_indices_address, expert_count, rows_per_task)
        return commands

    return ExpertLauncher(routing_output, build_commands)


def add_admitted_experts(
    builder: CpuGraphBuilder, moe: MoeSpec, buffers: ExpertBuffers, active_experts_address: int | None = None
) -> None:
    """Add launches that admit the layer's experts, read the missing ones, and run each as it arrives.

    `active_experts_address` limits that to some of the routed experts: an int64 count, followed by their indices.
    """
    resources = builder.resources
    assert resources.admission
    tables, reader_address = resources.admission
    poll_address = resources.get_kernel_address(CpuKernelSpec.from_function(expert_reads.poll_reads))
    if builder.lookahead_layers:  # The previous layer's prefetches continue during this layer's attention.
        builder.attach_to_parallel_launches(pack_command(poll_address, 1, True, reader_address))
    routing_output, sorted_tokens_address = _sort_assignments(builder, moe, buffers)
    matmuls = _prepare_matmuls(builder, moe, buffers, routing_output, sorted_tokens_address)
    builder.retained.append(routing_output)
    if active_experts_address is None:
        active_experts_address = routing_output.used_experts.ctypes.data
    assignment_count = buffers.inputs.token_count * moe.router.top_k
    capacity = min(assignment_count, len(moe.experts))
    builder.max_access_sizes.append(capacity)

    def get_layer_address(layer_index: int) -> int:
        return tables.get_layer_address(resources.expert_tables.first_expert_index[layer_index])

    prediction = builder.pending_prediction or RoutingPrediction(moe.layer_index, 0, 0, 0)
    builder.pending_prediction = None
    builder.add_launch(
        ADMISSION_KERNEL,
        1,
        tables.state_address,
        get_layer_address(moe.layer_index),
        active_experts_address,
        get_layer_address(prediction.layer_index),
        prediction.address,
        prediction.token_count,
        prediction.top_k,
    )

    # Not in the workspace, which must be as large as that of a graph with host look-up.
    schedule = np.zeros(expert_tasks.get_schedule_bytes(capacity) // 8, np.int64)
    builder.retained.append(schedule)
    schedule_arguments = schedule.ctypes.data, capacity
    schedule_kernel = CpuKernelSpec.from_function(expert_tasks.schedule_experts)
    builder.add_launch(schedule_kernel, 1, reader_address, active_experts_address, *schedule_arguments)

    expert_indices_address = schedule.ctypes.data + expert_tasks.Schedule.dtype.itemsize
    tokens_per_expert = ceil_div(assignment_count, len(moe.experts))
    commands = []
    tasks_per_expert = 0
    for matmul in matmuls:
        # Several threads share each matrix, because the last one to arrive is all that there is to compute.
        thread_count = min(resources.thread_count, ceil_div(matmul.matrix_bytes, _MIN_TASK_WEIGHT_BYTES))
        rows_per_task = choose_rows_per_task(matmul.row_count, matmul.matrix_bytes, 1, tokens_per_expert, thread_count)
        commands.append(matmul.pack_command(expert_indices_address, 1, rows_per_task))
        tasks_per_expert += ceil_div(matmul.row_count, rows_per_task)
    builder.add_launch(
        CpuKernelSpec.from_function(expert_tasks.run_expert_task),
        capacity * tasks_per_expert,
        reader_address,
        *schedule_arguments,
        builder.retain_commands(commands),
        platform.get_yield_function(),
    )
    builder.tail_start = len(builder.pending_launches)


def _sort_assignments(builder: CpuGraphBuilder, moe: MoeSpec, buffers: ExpertBuffers) -> tuple[RoutingOutput, int]:
    """Return the routing, and the address of each sorted assignment's token index, as int32."""
    first_expert_index = builder.resources.expert_tables.first_expert_index[moe.layer_index]
    expert_count = len(moe.experts)
    token_count = buffers.inputs.token_count
    routing_output = RoutingOutput(expert_count, token_count, first_expert_index)
    sorted_tokens_address = builder.allocate(INT32_BYTES * token_count * moe.router.top_k)
    builder.add_launch(
        CpuKernelSpec.from_function(kernels.sort_by_expert),
        min(token_count, 1),
        token_count,
        moe.router.top_k,
        expert_count,
        buffers.expert_indices_address,
        routing_output.starts.ctypes.data,
        sorted_tokens_address,
        buffers.output_rows_address,
        routing_output.used_experts.ctypes.data,
        first_expert_index,
    )
    return routing_output, sorted_tokens_address


def _prepare_matmuls(
    builder: CpuGraphBuilder,
    moe: MoeSpec,
    buffers: ExpertBuffers,
    routing_output: RoutingOutput,
    sorted_tokens_address: int,
) -> list[_ExpertMatmul]:
    """Return the gated matmul and the down matmul that each batch of experts runs."""
    expert = moe.experts[0]
    x = buffers.inputs
    resources = builder.resources
    slot_table_address = resources.expert_tables.slot_addresses.ctypes.data
    first_expert_index = resources.expert_tables.first_expert_index[moe.layer_index]
    starts_address = routing_output.starts.ctypes.data - INT32_BYTES * first_expert_index  # Kernels use expert indices.
    require_matmul_scratch(builder, *expert)
    input_addresses = prepare_inputs(builder, x, expert.gate, expert.up)
    intermediate_address = allocate_intermediate(builder, x.token_count * moe.router.top_k, expert)
    gate_offsets, up_offsets, down_offsets = (table.ctypes.data for table in resources.expert_tables.matrix_offsets)
    gate_bias_address, up_bias_address, _ = _get_bias_addresses(builder, moe)
    gate_global_scales, up_global_scales, down_global_scales = get_expert_global_scales(builder, moe)

    gated_kernel = make_gated_matmul_kernel(expert, moe.activation, is_routed=True, has_bias=moe.biases is not None)
    gated_matmul = _ExpertMatmul(
        kernel_address=resources.get_kernel_address(gated_kernel),
        row_count=expert.down.shape[1],
        matrix_bytes=expert.gate.size_bytes,
        slot_table_address=slot_table_address,
        starts_address=starts_address,
        operands=(
            *input_addresses,
            sorted_tokens_address,
            intermediate_address,
            gate_offsets,
            up_offsets,
            gate_bias_address,
            up_bias_address,
            gate_global_scales,
            up_global_scales,
        ),
    )
    down_matmul = _ExpertMatmul(
        kernel_address=resources.get_kernel_address(make_matmul_kernel(expert.down, is_routed=True)),
        row_count=x.width,
        matrix_bytes=expert.down.size_bytes,
        slot_table_address=slot_table_address,
        starts_address=starts_address,
        operands=(intermediate_address, buffers.outputs_address, down_offsets, _SCALES_IN_SLOT, down_global_scales),
    )
    return [gated_matmul, down_matmul]


def _select_experts(builder: CpuGraphBuilder, moe: MoeSpec, router_logits: Buffer, expert_indices_address: int) -> int:
    """Write each assignment's expert index to `expert_indices_address`, and return the address of their weights."""
    router = moe.router
    expert_count = router_logits.width
    weights_address = builder.allocate(FLOAT32_BYTES * router_logits.token_count * router.top_k)
    builder.resources.require_scratch(kernels.get_scratch_bytes(expert_count))
    builder.add_row_launch(
        CpuKernelSpec.from_function(kernels.select_experts, expert_count=expert_count, **router.get_kernel_settings()),
        router_logits.token_count,
        router_logits.address,
        expert_indices_address,
        weights_address,
        builder.resources.expert_tables.first_expert_index[moe.layer_index],
        builder.get_weight_address(router.selection_bias),
        builder.get_weight_address(router.expert_scales),
        *builder.get_hash_routing_arguments(router, router_logits.token_count, lambda array: array.ctypes.data),
    )
    return weights_address


def _get_bias_addresses(builder: CpuGraphBuilder, moe: MoeSpec) -> list[int]:
    """Return the gate, up and down biases' addresses, offset so that kernels can index them by expert index."""
    if moe.biases is None:
        return [0, 0, 0]
    first_expert_index = builder.resources.expert_tables.first_expert_index[moe.layer_index]
    addresses = []
    for bias in moe.biases:
        expert_bias_bytes = FLOAT32_BYTES * (bias.shape[0] // len(moe.experts))
        addresses.append(builder.get_weight_address(bias) - first_expert_index * expert_bias_bytes)
    return addresses


def add_shared_expert(
    builder: CpuGraphBuilder, output: Buffer, shared_output: Buffer, gate_logits: Buffer | None
) -> None:
    if gate_logits:
        apply_gate(builder, shared_output, gate_logits, "sigmoid")
    add(builder, output, shared_output, 1.0)


class CpuMoeOps(CpuGraphBuilder):
    routed_experts = routed_experts
    predict_routing = predict_routing
    add_shared_expert = add_shared_expert
