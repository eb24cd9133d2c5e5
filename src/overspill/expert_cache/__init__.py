"""Caches the routed experts of a mixture-of-experts model in GPU and host memory, and loads the others from disk.

An *expert index* numbers all experts consecutively, layer by layer. A *slot* is the memory for one cached expert, and
is identified by its address. An *access* is the set of experts to which one layer routes in one step.

`ExpertCache` is the interface for the engine and the back ends. It delegates to a `CacheTier`, which runs accesses on a
`SlotCache`. With a GPU, a `GpuCacheTier` adds a second `SlotCache` in host memory.
"""
