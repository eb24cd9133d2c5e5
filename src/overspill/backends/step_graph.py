"""A recorded step: segments of kernel launches, separated by graph breaks at which the host does work.

The type parameters are a back end's own: `LaunchesT` is one segment's launches in the form that its device runs, and
`ContextT` is its `StepContext`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from overspill.backends.batch_metadata import BatchMetadata
from overspill.backends.interface import SequenceChunk
from overspill.backends.workspace import EMPTY_BUFFER, Buffer


class StepContext[LaunchesT](Protocol):
    """One run of a graph. A back end adds whatever its graph breaks need, such as the expert provider."""

    @property
    def batch(self) -> Sequence[SequenceChunk]: ...

    def launch(self, launches: LaunchesT, /) -> object:
        """Start `launches` after all earlier ones, without waiting for them."""


class GraphBreak[ContextT](Protocol):
    """Host work between two segments: supplying a layer's experts or a table's rows, or host-driven attention."""

    def run(self, context: ContextT, /) -> None:
        """The preceding segment has been launched but may be unfinished, so wait before reading its results."""


@dataclass
class StepGraph[LaunchesT, ContextT: StepContext[Any]]:
    """The launches of one step. They hold absolute addresses, so they are valid only for one workspace."""

    metadata: BatchMetadata
    segments: list[tuple[LaunchesT, GraphBreak[ContextT] | None]]
    logits: Buffer
    workspace_bytes: int
    layer_count: int = field(default=0, kw_only=True)  # Its KV caches, to which its own size is about proportional.
    input_hidden_states: Buffer = field(default=EMPTY_BUFFER, kw_only=True)  # The host fills it before the step.
    output_hidden_states: Buffer = field(default=EMPTY_BUFFER, kw_only=True)

    def run(self, context: ContextT) -> None:
        """Launch the whole step. The caller writes `metadata` before, and waits for the device after."""
        launch = context.launch
        for launches, graph_break in self.segments:
            launch(launches)
            if graph_break is not None:
                graph_break.run(context)
