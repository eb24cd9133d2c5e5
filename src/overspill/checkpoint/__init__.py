"""Finds or downloads a GGUF or safetensors model, and parses its headers into a config and tensor byte ranges."""

from overspill.checkpoint.resolver import open_checkpoint
from overspill.checkpoint.types import Checkpoint, SourceFile, Tensor

__all__ = ["Checkpoint", "SourceFile", "Tensor", "open_checkpoint"]
