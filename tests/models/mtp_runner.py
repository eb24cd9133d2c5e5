"""Runs a model and its MTP head on a back end, each as the only model of an engine, without a drafter."""

import copy
from unittest import mock

import numpy as np
import torch

from overspill import LLM
from overspill.builder import model_loader
from overspill.models.registry import build_model, build_mtp_head, check_config
from overspill.packed_store import open_model
from overspill.storage.weight_source import WeightSource
from tests.support.gpu import get_backend

CHAINED_STEP_COUNT = 3


def open_path(path):
    checkpoint, _ = open_model(path, None, check_config, print)
    return checkpoint


def compute_head_logprobs(path, token_ids, head_path=None, **options):
    """Return the head's log-probabilities after each token, as [token, vocabulary].

    The head reads the model's hidden states, except for the last `CHAINED_STEP_COUNT` tokens, where it reads its own.
    """
    checkpoint = open_path(path)
    model = build_model(checkpoint)
    head_checkpoint = open_path(head_path) if head_path else checkpoint
    head = copy.copy(build_mtp_head(model, checkpoint, head_checkpoint))
    head.experts_by_layer = [()] * len(model.experts_by_layer) + head.experts_by_layer
    head.build_reduced_model = model.build_reduced_model
    prompt_length = len(token_ids) - CHAINED_STEP_COUNT
    _, model_states = _run_steps(model, path, token_ids[: prompt_length - 1], None, options)
    input_states = np.concatenate([np.zeros_like(model_states[:1]), model_states])
    weight_source = WeightSource([*checkpoint.tensors.values(), *head_checkpoint.tensors.values()])
    with mock.patch.object(model_loader, "open_model", return_value=(checkpoint, weight_source)):
        logits, _ = _run_steps(head, path, token_ids, input_states, options)
    return torch.from_numpy(logits).log_softmax(-1).numpy()


def _run_steps(model, path, token_ids, input_states, options):
    """Return every token's logits and hidden state. Each token after those of `input_states` runs in its own step."""
    prompt_length = len(token_ids if input_states is None else input_states)
    logits = []
    output_states = []
    with (
        mock.patch.object(model_loader, "build_model", return_value=model),
        LLM(path, speculative="off", **options) as llm,
    ):
        backend = get_backend(llm)
        run_step = backend.run

        def run_with_hidden_states(batch, experts):
            (chunk,) = batch
            start = chunk.start_position
            end = start + len(chunk.token_ids)
            inputs = None
            if input_states is not None:
                inputs = input_states[start:end] if start < prompt_length else output_states[-1][-1:]
            full_chunk = chunk._replace(
                token_ids=token_ids[start:end],
                logit_count=end - start,
                is_greedy=False,
                hidden_state_count=end - start,
                input_hidden_states=inputs,
            )
            logits.append(run_step([full_chunk], experts).copy())
            output_states.append(backend.get_hidden_states().copy())
            return logits[-1][end - start - chunk.logit_count :].copy()

        backend.run = run_with_hidden_states
        step_count = 1 + len(token_ids) - prompt_length
        llm.generate(token_ids[:prompt_length], max_tokens=step_count, ignore_eos=True, cache=False)
    return np.concatenate(logits), np.concatenate(output_states)
