"""Disk I/O for weights and KV: asynchronous reads, authenticated encryption, keys and the disk quota."""
