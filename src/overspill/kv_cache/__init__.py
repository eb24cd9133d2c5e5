"""The paged KV cache: block allocation, prefix caching, offload and token eviction.

`manager.KvCacheManager` is the engine's entry point, and `factory.create_kv_cache` builds it.
"""
