"""Runs transformers models with their experts in Overspill's expert cache. Requires the `hf` extra."""

try:
    from overspill.hf.loader import from_pretrained
except ModuleNotFoundError as error:
    if error.name not in ("torch", "transformers"):
        raise
    raise ImportError("overspill.hf needs the hf extra: pip install 'overspill[hf]'") from error

__all__ = ["from_pretrained"]
