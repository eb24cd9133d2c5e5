"""Hidden states enter and leave a step, for any mix of chunks, and the LM head runs only on rows that need logits."""

import numpy as np
import pytest

from overspill.backends.interface import SequenceChunk
from overspill.backends.numerics import hash_forward
from tests.support.op_runner import load_ops, make_random_matrix

WIDTH = 64


def forward(ops, table, head):
    with ops.scope():  # Launches that precede `read_hidden_states` must not overwrite its input.
        ops.rms_norm(ops.embed(table, 1.0), None, 1e-6)
    x = ops.read_hidden_states(WIDTH)
    ops.add(x, ops.embed(table, 1.0), 1.0)
    x = ops.select_output_rows(x)
    with ops.scope():
        ops.write_hidden_states(x)
    ops.add(x, x, 1.0)
    return ops.linear(ops.select_logit_rows(x), head)[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "counts",  # For each chunk: tokens, logits, hidden states.
    [[(1, 1, 1)], [(3, 1, 0)], [(4, 0, 4)], [(5, 1, 3), (2, 2, 0), (3, 2, 1), (2, 0, 2)]],
)
def test_step_outputs_the_requested_rows(tmp_path, kernel_cache, gpu, device, counts):
    rng = np.random.default_rng(0)
    weights = [("F32", *make_random_matrix("F32", 32, WIDTH, rng)) for _ in range(2)]
    batch = []
    expected_logits = []
    expected_states = []
    for token_count, logit_count, hidden_state_count in counts:
        token_ids = rng.integers(0, 32, token_count).tolist()
        inputs = rng.normal(size=(token_count, WIDTH)).astype(np.float32)
        chunk = SequenceChunk(token_ids, 0, np.zeros((1, 1), np.int64), logit_count)
        batch.append(chunk._replace(hidden_state_count=hidden_state_count, input_hidden_states=inputs))
        rows = inputs + weights[0][2][token_ids].astype(np.float32)
        expected_states.extend(rows[token_count - hidden_state_count :])
        expected_logits.extend(2 * rows[token_count - logit_count :] @ weights[1][2].T)
    with load_ops(device, tmp_path, kernel_cache, forward, *weights) as run_ops:
        logits = run_ops.backend.run(batch, None)
        np.testing.assert_allclose(logits, np.reshape(expected_logits, (-1, 32)), atol=5e-3)  # A GPU may use float16.
        assert run_ops.backend.get_hidden_states().tolist() == np.array(expected_states).tolist()


def test_numerics_id_ignores_the_output_of_hidden_states():
    def write_states(ops):
        x = ops.read_hidden_states(WIDTH)
        ops.write_hidden_states(x)
        return ops.rms_norm(ops.select_logit_rows(x), None, 1e-6)

    assert hash_forward(write_states) == hash_forward(
        lambda ops: ops.rms_norm(ops.read_hidden_states(WIDTH), None, 1e-6)
    )
