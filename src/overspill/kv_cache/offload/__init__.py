"""KV offload: blocks of unfinished sequences that are kept in host memory or on disk, and streamed to attention."""
