"""The launch that selects a layer's experts, and in a leased step also admits them and posts the CPU's request."""

from typing import NamedTuple

from overspill.backends.cpu.graph_builder import RoutingPrediction
from overspill.backends.cuda.graph_builder import CudaGraphBuilder
from overspill.backends.cuda.kernels import routing
from overspill.backends.cuda.row_kernel import RowKernel, get_row_stride
from overspill.backends.specs.moe import MoeSpec
from overspill.backends.workspace import Buffer
from overspill.sizes import FLOAT32_BYTES


class AdmissionArguments(NamedTuple):
    """The arguments of `select_experts` for `admit_misses`, in order."""

    slot_table_address: int = 0
    host_slots_address: int = 0
    last_accesses_address: int = 0
    victim_queue_address: int = 0
    plan_address: int = 0
    cpu_share: int = 0


class RequestArguments(NamedTuple):
    """The arguments of `select_experts` for `post_request`, in order. The defaults post nothing."""

    mailbox_address: int = 0
    request_address: int = 0
    request_number: int = 0
    host_inputs_address: int = 0
    inputs_address: int = 0
    input_stride: int = 0
    input_width: int = 0
    predictions_address: int = 0
    prediction_count: int = 0


def predict_routing(builder: CudaGraphBuilder, moe: MoeSpec, router_logits: Buffer) -> None:
    """The next request passes the prediction to the CPU, which prefetches from disk."""
    shape = router_logits.token_count, moe.router.top_k
    # The workspace would not do, since the caller's scope ends first.
    address = builder.get_mapped_buffer("prediction", 8 * shape[0] * shape[1]).mirror_address
    builder.pending_prediction = RoutingPrediction(moe.layer_index, address, *shape)
    select_experts(builder, moe, router_logits, address)


def select_experts(
    builder: CudaGraphBuilder,
    moe: MoeSpec,
    router_logits: Buffer,
    expert_indices_address: int,
    admission: AdmissionArguments | None = None,
    request: RequestArguments | None = None,
) -> int:
    """Write each assignment's expert index to `expert_indices_address`, and return the address of their weights."""
    router = moe.router
    token_count = router_logits.token_count
    kernel = RowKernel.from_function(
        routing.select_experts,
        router_logits.width,
        needs_whole_rows=True,
        admits=admission is not None,
        **router.get_kernel_settings(),
        row_stride=get_row_stride(router_logits.width),
    )
    weights_address = builder.allocate(FLOAT32_BYTES * token_count * router.top_k)
    launch = kernel.make_launch(
        token_count,
        router_logits.address,
        expert_indices_address,
        weights_address,
        builder.resources.expert_tables.first_expert_index[moe.layer_index],
        builder.get_weight_address(router.selection_bias),
        builder.get_weight_address(router.expert_scales),
        *builder.get_hash_routing_arguments(router, token_count, builder.get_input_address),
        *(admission or AdmissionArguments()),
        *(request or RequestArguments()),
    )
    if admission:
        launch = launch._replace(grid=(min(token_count, 1),))
    builder.add_launch(launch)
    return weights_address
