"""The forward and backward passes of one experts module.

Overspill does the matrix multiplications, and the module supplies the biases, activation and norm between them. Each
expert is computed separately, so no result depends on which experts were resident together.

An assignment is one (token, rank) pair of the router's top-k, numbered `token * top_k + rank`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from overspill.array_types import Int64Array
from overspill.backends.expert_grouping import ExpertGroups
from overspill.backends.specs.matmul import MlpWeights
from overspill.expert_cache.index import get_expert_tensors
from overspill.hf.expert_runtime import ExpertRuntime
from overspill.hf.tensors import view_tensor
from overspill.memory.events import CompletedEvent, Event

_GATE, _UP, _DOWN = range(3)  # Indices into MlpWeights.
_MAX_BATCH_ROWS = 512  # An expert batch is split after about this many assignments, to bound its activations.
_EXPERT_ACTIVATION_COPIES = 6  # Float32 copies of an assignment's hidden and intermediate rows that exist at once.
_HIDDEN_STATE_COPIES = 12  # Copies of the hidden states that one transformers layer holds at once.


class ExpertLayerHandle(NamedTuple):
    """Connects an experts module to the runtime that caches its weights."""

    runtime: ExpertRuntime
    layer_index: int
    experts: Sequence[MlpWeights]

    @property
    def first_expert_index(self) -> int:
        """The model-wide index of this layer's expert 0."""
        return self.runtime.expert_index.tables.first_expert_index[self.layer_index]

    @property
    def input_projections(self) -> tuple[int, ...]:
        """The matrices whose outputs are concatenated for the activation. A fused gate and up is one matrix."""
        return (_UP,) if self.experts[0].gate is self.experts[0].up else (_GATE, _UP)


def forward_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Implement transformers' experts interface: [tokens, hidden_size] in and out, with [tokens, top_k] routing."""
    is_training = bool(module.overspill_layer.runtime.learning_rate) or any(
        parameter.requires_grad for parameter in module.parameters()
    )
    # This input makes autograd call `backward` even if `hidden_states` does not require a gradient.
    grad_trigger = torch.empty(0, requires_grad=is_training)
    outputs = _ExpertsFunction.apply(hidden_states.float(), grad_trigger, module, top_k_index)
    outputs = outputs.view(*top_k_index.shape, -1)  # [tokens, top_k, hidden_size]
    weighted_sum = torch.bmm(top_k_weights[:, None].float(), outputs)[:, 0]
    return weighted_sum.to(hidden_states.dtype)


class _ExpertsFunction(torch.autograd.Function):
    """Maps [tokens, hidden_size] to each assignment's unweighted expert output, [tokens * top_k, hidden_size]."""

    @staticmethod
    def forward(
        context: Any, hidden_states: torch.Tensor, grad_trigger: torch.Tensor, module: Any, top_k_index: torch.Tensor
    ) -> torch.Tensor:
        layer: ExpertLayerHandle = module.overspill_layer
        token_count, top_k = top_k_index.shape
        groups = ExpertGroups(top_k_index.numpy(), len(layer.experts))
        routing = groups.to_routing(layer.first_expert_index)
        context.save_for_backward(hidden_states)
        context.module = module
        context.groups = groups
        context.routing = routing

        inputs = hidden_states.detach().numpy()
        hidden_size, intermediate_size = layer.experts[0].down.shape
        outputs = np.zeros((token_count * top_k, hidden_size), np.float32)

        def launch_experts(expert_indices: Int64Array) -> Event:
            expert_ids = np.sort(expert_indices) - layer.first_expert_index
            for batch_ids in _split_by_row_count(expert_ids, groups.counts[expert_ids]):
                assignments = np.concatenate([groups.get_assignments(expert_id) for expert_id in batch_ids.tolist()])
                batch_inputs = inputs[assignments // top_k]
                outputs[assignments] = _run_experts(module, batch_ids, groups.counts[batch_ids], batch_inputs)
            return CompletedEvent()

        if len(routing.expert_indices):
            batch_row_count = min(token_count + _MAX_BATCH_ROWS, len(outputs))
            row_bytes = _EXPERT_ACTIVATION_COPIES * (hidden_size + intermediate_size) * outputs.itemsize
            workspace_bytes = outputs.nbytes + batch_row_count * row_bytes + _HIDDEN_STATE_COPIES * inputs.nbytes
            context.versions = layer.runtime.run_forward(
                layer.layer_index, routing, launch_experts, token_count, workspace_bytes
            )
        return torch.from_numpy(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden_states,) = context.saved_tensors
        layer: ExpertLayerHandle = context.module.overspill_layer
        token_count, hidden_size = hidden_states.shape
        top_k = len(output_grads) // token_count
        input_grads = hidden_states.new_zeros(len(output_grads), hidden_size)  # [tokens * top_k, hidden_size]

        def launch_experts(expert_indices: Int64Array) -> Event:
            for expert_id in (expert_indices - layer.first_expert_index).tolist():
                assignments = torch.from_numpy(context.groups.get_assignments(expert_id))
                input_grads[assignments] = _backpropagate_expert(
                    context.module, expert_id, hidden_states[assignments // top_k], output_grads[assignments]
                )
            return CompletedEvent()

        if len(context.routing.expert_indices):
            layer.runtime.run_backward(context.routing, launch_experts, context.versions)
        return input_grads.view(token_count, top_k, -1).sum(1), None, None, None


def _split_by_row_count(expert_ids: Int64Array, row_counts: Int64Array) -> list[Int64Array]:
    batch_indices = row_counts.cumsum() // _MAX_BATCH_ROWS
    if batch_indices[-1] == 0:
        return [expert_ids]
    return np.split(expert_ids, np.flatnonzero(np.diff(batch_indices)) + 1)


def _run_experts(module: Any, expert_ids: Int64Array, row_counts: Int64Array, inputs: np.ndarray) -> np.ndarray:
    """Run resident experts on `inputs`, which has `row_counts[i]` consecutive rows for `expert_ids[i]`."""
    layer: ExpertLayerHandle = module.overspill_layer
    expert_indices = expert_ids + layer.first_expert_index

    def apply_projection(projection: int, rows: np.ndarray) -> np.ndarray:
        return layer.runtime.matmul.multiply_experts(
            layer.experts[0][projection], projection, expert_indices, row_counts, rows
        )

    def apply_per_expert(function: Callable[[Any, int, torch.Tensor], torch.Tensor], rows: np.ndarray) -> np.ndarray:
        rows_by_expert = zip(expert_ids.tolist(), torch.split(torch.from_numpy(rows), row_counts.tolist()), strict=True)
        return torch.cat(
            [function(module, expert_id, expert_rows) for expert_id, expert_rows in rows_by_expert]
        ).numpy()

    gate_up = np.concatenate([apply_projection(projection, inputs) for projection in layer.input_projections], 1)
    outputs = apply_projection(_DOWN, apply_per_expert(_apply_activation, gate_up))
    if module.has_bias or module.has_post_expert_norm:
        return apply_per_expert(_apply_output_ops, outputs)
    return outputs


def _backpropagate_expert(
    module: Any, expert_id: int, inputs: torch.Tensor, output_grads: torch.Tensor
) -> torch.Tensor:
    """Recompute one expert in PyTorch and return its input gradients. Inside `sgd`, also update its weights."""
    layer: ExpertLayerHandle = module.overspill_layer
    matrices = _copy_weights_as_float32(layer, expert_id)
    inputs.requires_grad_()
    with torch.enable_grad():
        gate_up = torch.cat([inputs @ matrix.T for matrix in matrices[:-1]], 1)
        outputs = _apply_activation(module, expert_id, gate_up) @ matrices[-1].T
        torch.autograd.backward(_apply_output_ops(module, expert_id, outputs), output_grads)
    if layer.runtime.learning_rate:
        _apply_sgd_step(layer, expert_id, [matrix.grad for matrix in matrices])
    for matrix in matrices:
        matrix.detach().zero_()  # Weights must not remain in freed memory.
    assert inputs.grad is not None
    return inputs.grad


def _apply_activation(module: Any, expert_id: int, gate_up: torch.Tensor) -> torch.Tensor:
    if module.has_bias:
        biases = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        gate_up = gate_up + biases[expert_id]
    activations: torch.Tensor = module._apply_gate(gate_up) if module.has_gate else module.act_fn(gate_up)
    return activations


def _apply_output_ops(module: Any, expert_id: int, outputs: torch.Tensor) -> torch.Tensor:
    """Apply the down projection's bias and the post-expert norm, if the module has them."""
    if module.has_bias:
        outputs = outputs + module.down_proj_bias[expert_id]
    if module.has_post_expert_norm:
        outputs = module._apply_post_expert_norm(outputs, torch.full((len(outputs),), expert_id)).float()
    return outputs


def _copy_weights_as_float32(layer: ExpertLayerHandle, expert_id: int) -> list[torch.Tensor]:
    """Return the input projections and then the down projection, each [rows, columns], from the expert's slot."""
    tables = layer.runtime.expert_index.tables
    expert_index = layer.first_expert_index + expert_id
    matrices = []
    for projection in (*layer.input_projections, _DOWN):
        tensor = layer.experts[expert_id][projection]
        address = tables.slot_addresses.item(expert_index) + tables.matrix_offsets.item(projection, expert_index, 0)
        values = view_tensor(address, tensor).to(torch.float32, copy=True)
        matrix = values.view(tensor.shape[::-1]).T if tensor.is_transposed else values.view(tensor.shape)
        matrices.append(matrix.requires_grad_(bool(layer.runtime.learning_rate)))
    return matrices


def _apply_sgd_step(layer: ExpertLayerHandle, expert_id: int, gradients: list[Any]) -> None:
    with (
        layer.runtime.editor.begin_update(get_expert_tensors(layer.experts[expert_id])) as transaction,
        transaction.edit_weights(stochastic_rounding=True) as weights,
    ):
        for weight, gradient in zip(weights, gradients, strict=True):
            torch.from_numpy(weight).sub_(gradient, alpha=layer.runtime.learning_rate)
