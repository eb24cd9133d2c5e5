"""An `LLM` with the additional operations of a cluster worker: KV transfer and machine-wide memory limits."""

import contextlib
from functools import partial

from overspill.budget.controller import KvDemand
from overspill.distributed.machine_budget import MachineLayout
from overspill.engine.kv_connector import KvConnector
from overspill.errors import BudgetError
from overspill.llm import LLM


class WorkerEngine(LLM):
    """The engine inside a `Worker` actor. Call `enable_kv_transfer` before submitting any request."""

    _transfer_page_count = 3  # The memory plan reserves this many KV pages for encryption and transfer.

    kv_connector: KvConnector  # Created by `enable_kv_transfer`.

    def enable_kv_transfer(self, min_free_bytes: int | None = None) -> None:
        """Create the KV connector.

        Pass `min_free_bytes` for an automatic budget: the caches then shrink when the machine has less memory free.
        """
        self.kv_connector = KvConnector(self._kv, self._compute_kv_compatibility_id())

        def configure_engine(demand: KvDemand) -> None:
            self._engine.core.attach_kv_connector(self.kv_connector)
            if min_free_bytes is not None:
                self._memory_controller.monitor_free_memory(min_free_bytes)

        self._engine.call_between_steps(configure_engine)

    def set_machine_layout(self, layout: MachineLayout) -> None:
        """Make error messages suggest a `--memory` for the whole machine, not for this worker's share of it."""
        self._memory_controller.set_flag_converter(layout.compute_machine_bytes)

    def grow_send_buffer(self, size_bytes: int) -> None:
        """Add `size_bytes` to the connector's send buffer, or do nothing if the memory budget is too small."""
        with contextlib.suppress(BudgetError):
            self._engine.call_between_steps(partial(self._memory_controller.add_host_reserve, size_bytes))
            self.kv_connector.send_buffer_bytes += size_bytes

    @property
    def progress(self) -> int:
        """A counter that increases while the engine computes, even within a long step."""
        return self._engine.core.stats.step_count + self._experts.access_clock

    def get_vocabulary(self) -> list[bytes]:
        """Return the bytes of each token, by token id."""
        return list(map(self.token_bytes, range(self.model_info.vocab_size)))

    def wake(self) -> None:
        """Tell the engine thread that pages have arrived or have been fetched."""
        self._engine.wake()
