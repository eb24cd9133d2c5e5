"""Speculative decoding: drafters, and the choice of how many of their tokens a step verifies."""
