"""Fine-tunes a model's experts on a text, in less memory than they occupy.

overspill pack ibm-granite/granite-3.1-1b-a400m-instruct tuned
python examples/fine_tune.py tuned notes.txt --memory 2GiB
overspill run tuned "What do my notes say?"
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

from overspill.hf import from_pretrained

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("store")
parser.add_argument("text", type=Path)
parser.add_argument("--memory", default="2GiB")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--tokens", type=int, default=128, help="tokens in each step")
parser.add_argument("--learning-rate", type=float, default=0.01)
arguments = parser.parse_args()

# The reserve covers the activations that autograd saves for the other layers.
model = from_pretrained(
    arguments.store, memory=arguments.memory, reserve=f"{2 * arguments.tokens}MiB", dtype=torch.float32
)
model.requires_grad_(False)  # Train only the experts.
tokenizer = AutoTokenizer.from_pretrained(arguments.store)
token_ids = tokenizer(arguments.text.read_text("utf-8-sig"), return_tensors="pt").input_ids
batches = [batch for batch in token_ids.split(arguments.tokens, 1) if batch.shape[1] > 1]

with model.overspill.sgd(arguments.learning_rate):
    for step in range(arguments.steps):
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()  # Updates each expert and writes it to the store.
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
print(f"peak memory {model.stats()['peak_rss_bytes'] >> 20} MiB")
