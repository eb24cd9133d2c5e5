"""Chat templates for the families whose publisher describes the prompt format only in Python code."""

from importlib import resources

# Keyed by `model_type` in config.json, and by `general.architecture` in GGUF metadata.
_FILE_NAMES = {
    "deepseek_v32": "deepseek_v32.jinja",
    "deepseek32": "deepseek_v32.jinja",
    "deepseek_v4": "deepseek_v4.jinja",
    "deepseek4": "deepseek_v4.jinja",
}
_SHARED_MACROS_FILE = "dsml.jinja"


def find_builtin_template(family: str) -> str | None:
    """Return the Jinja source to use for a checkpoint of `family` that has no template, or None if there is none."""
    if family not in _FILE_NAMES:
        return None
    directory = resources.files(__name__)
    return "".join((directory / name).read_text("utf-8") for name in (_SHARED_MACROS_FILE, _FILE_NAMES[family]))
