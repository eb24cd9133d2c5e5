"""The CPU's just-in-time compiler: builds LLVM IR from kernel functions, compiles it, and caches the machine code."""
