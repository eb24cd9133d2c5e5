"""Allocators under a hard memory budget, and the events that order the reuse of their memory."""
