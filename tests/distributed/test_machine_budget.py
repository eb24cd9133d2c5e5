"""The division of a machine's memory budget among its processes."""

from hypothesis import given
from hypothesis import strategies as st

from overspill.distributed.machine_budget import MachineLayout
from overspill.sizes import MIB


@given(
    layout=st.builds(MachineLayout, st.integers(1, 8), st.booleans(), st.booleans()), worker_mib=st.integers(1, 100_000)
)
def test_machine_budget_is_the_smallest_that_gives_each_worker_enough(layout, worker_mib):
    machine_bytes = layout.compute_machine_bytes(worker_mib * MIB)
    assert layout.compute_worker_bytes(machine_bytes) >= worker_mib * MIB
    assert layout.compute_worker_bytes(machine_bytes - 2 * MIB) < worker_mib * MIB
