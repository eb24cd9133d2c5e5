"""Grouping token-to-expert assignments on the host."""

import numpy as np

from overspill.backends.expert_grouping import ExpertGroups


def test_assignments_are_grouped_in_token_order_and_out_of_range_ids_are_ignored():
    groups = ExpertGroups(np.array([[2, 0], [4, 2], [2, 3]]), expert_count=4)
    assert [groups.get_assignments(expert_id).tolist() for expert_id in range(4)] == [[1], [], [0, 3, 4], [5]]
    routing = groups.to_routing(first_expert_index=8)
    assert routing.expert_indices.tolist() == [8, 10, 11]
    assert routing.get_token_fractions().tolist() == [1 / 3, 1, 1 / 3]
