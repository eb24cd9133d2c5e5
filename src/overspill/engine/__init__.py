"""Runs requests: input processing, scheduling, the step loop, sampling and outputs.

A request passes through these modules in order:

1. `input_processor` validates and tokenizes it on the caller's thread, and builds a `SamplingRequest`.
2. `core_thread` queues it for the engine thread, which calls `EngineCore.step` in a loop.
3. `scheduler` selects the tokens of each step, and `core` runs the model on them.
4. `sampler` picks the next token, which `sampling_request` detokenizes and appends to an `OutputLog`.
5. The caller reads the log through `output_stream` or `prompt_batch`.
"""
