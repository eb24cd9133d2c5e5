"""Prints options.md from the declared options: `python docs/options.py > docs/options.md`."""

from dataclasses import fields

from overspill.config.load import LoadOptions
from overspill.config.sampling import ChatParams, SamplingParams
from overspill.config.validation import get_option_spec
from overspill.server.config import DEFAULT_SAMPLING_NAMES, ServeOptions

SERVE_FLAGS = ", ".join(f"`--{name.replace('_', '-')}`" for name in DEFAULT_SAMPLING_NAMES)

print("# Options\n\nEach is a flag of the command line and, with underscores, a keyword in [Python](python.md).")
for title, accepted_by, options in (
    ("Loading", "`run`, `chat`, `serve`, `plan`, `perplexity` and `LLM(...)`", LoadOptions),
    ("Sampling", "`run`, `chat` and the methods that generate", SamplingParams),
    ("Chat", "`run`, `chat` and the methods that apply a chat template; see [Tools and schemas](tools.md)", ChatParams),
    ("Serving", "[`serve`](server.md)", ServeOptions),
):
    print(f"\n## {title}\n\nFor {accepted_by}.\n\n| Flag | Meaning |\n|---|---|")
    for option in fields(options)[len(fields(options.__base__)) :]:
        flag = f"--{option.name.replace('_', '-')}"
        names = f"`{flag}`, `--no-{flag[2:]}`" if option.default is True else f"`{flag}`"
        default = f" Default: `{option.default}`." if option.default else ""
        print(f"| {names} | {get_option_spec(option).description}{default} |")
print(f"\n`serve` also takes these, as defaults for requests: {SERVE_FLAGS}.")
print(
    """
## The model's defaults

Temperature, top-k, top-p, min-p and the repetition penalty default to the model's own: `generation_config.json`, or a
GGUF's `general.sampling` keys. A file that has none gets [its publisher's](models.md#sampling-defaults), or else is
run greedily. Giving a filter without a temperature samples at 1.
Biases and penalties apply first, then temperature, top-k, top-p and min-p. Log-probabilities are the
model's own, from before all of these."""
)
