"""Chooses a device, and constructs an engine with its back end, caches and memory controller."""
