"""Lossy token eviction, which keeps each full-attention layer within `--kv-budget` tokens."""
