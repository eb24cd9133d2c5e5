"""The CPU back end: vector kernels that are compiled for this machine and run on a thread pool."""
