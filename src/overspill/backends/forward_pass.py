"""What a back end keeps for each forward function that it runs: the model's, and optionally a drafter's."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from overspill.backends.batch_metadata import BatchShape, ExpertLookup
from overspill.backends.interface import DraftForward, EvictionConfig, ExpertTables
from overspill.backends.ops import ForwardFunction
from overspill.backends.row_tables.table_set import TableSet
from overspill.checkpoint.types import Tensor

# The limits of a draft step. It needs logits for at most one token of each sequence.
MAX_DRAFT_STEP_TOKENS = 32
MAX_DRAFT_SEQUENCES = 4
MAX_DRAFT_SHAPE = BatchShape.make_worst_case(MAX_DRAFT_STEP_TOKENS, MAX_DRAFT_SEQUENCES)._replace(
    host_driven_tile_count=0, hidden_state_count=MAX_DRAFT_SEQUENCES, is_draft=True
)


@dataclass
class ForwardPass:
    forward: ForwardFunction
    layer_count: int
    expert_tables: ExpertTables  # With the layer indices that `forward` uses.
    tables: TableSet  # Those that `forward` reads.
    eviction: EvictionConfig | None = None
    max_hidden_state_count: int = 0
    max_top_k: int = 0  # On a GPU: of all its layers, or 0 if it has no routed experts.
    expert_lookup: ExpertLookup = "host"  # The one that its next step tries first, if that is eligible for a lease.

    @classmethod
    def for_drafter(cls, draft: DraftForward, expert_tables: ExpertTables, all_tables: TableSet) -> Self:
        first_expert_index = {
            layer_index - draft.layer_index_offset: expert_index
            for layer_index, expert_index in expert_tables.first_expert_index.items()
        }
        expert_tables = expert_tables._replace(first_expert_index=first_expert_index)
        return cls(draft.forward, draft.layer_count, expert_tables, all_tables.create_subset())

    def request_hidden_states(self, shape: BatchShape) -> BatchShape:
        """Return `shape` with the most hidden states that a drafter can need."""
        row_count = min(shape.token_count, self.max_hidden_state_count)
        extra_count = min(shape.token_count - shape.logit_count, row_count)
        return shape._replace(hidden_state_count=row_count, extra_output_count=extra_count)


@contextmanager
def list_requested_weights(weight_addresses: dict[Tensor, int]) -> Iterator[list[Tensor]]:
    """Yield a list that receives the weights that the body's dry runs request, even if they were registered before."""
    earlier_addresses = dict(weight_addresses)
    weight_addresses.clear()
    tensors: list[Tensor] = []
    yield tensors
    tensors += weight_addresses
    weight_addresses.update(earlier_addresses)
