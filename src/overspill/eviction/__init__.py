"""Eviction policies for the expert cache and the prefix cache, and the access statistics that they read."""
