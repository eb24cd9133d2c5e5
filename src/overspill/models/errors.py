"""Builds the errors for a checkpoint that is inconsistent, or that needs an unimplemented feature."""

from pathlib import Path

from overspill.errors import CheckpointError, UnsupportedError


def make_invalid_model_error(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"{path} is not a valid model: {cause}")


def make_unsupported_variant_error(path: Path, feature: str) -> UnsupportedError:
    return UnsupportedError(f"{path} has {feature}, so it is an unsupported variant of its family")
