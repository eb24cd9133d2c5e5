"""Device-independent descriptions of layers and their KV caches, which models pass to `Ops`."""
