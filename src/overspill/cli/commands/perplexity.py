"""`overspill perplexity`: measures a model's perplexity on a text file."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from overspill.cli.flags import ModelArgument, OptionValues, add_option_flags
from overspill.cli.output import print_json, print_line, print_status
from overspill.cli.text_input import read_text
from overspill.config.load import LoadOptions
from overspill.config.sampling import PerplexityParams
from overspill.llm import LLM


@add_option_flags("load_kwargs", LoadOptions, help_panel="Loading")
def print_perplexity(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(help="A UTF-8 text file.")],
    *,
    max_tokens: Annotated[int | None, typer.Option(help="Use only this many tokens from the start of FILE.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
    load_kwargs: OptionValues,
) -> None:
    """Measure perplexity as llama.cpp does, in windows of --context tokens (512 by default)."""
    text = read_text(file)
    perplexity_kwargs = {"window": load_kwargs.get("context"), "max_tokens": max_tokens}
    PerplexityParams.from_dict(perplexity_kwargs)  # Reject invalid values before the model loads.
    load_kwargs = {**load_kwargs, "speculative": "off"}  # Nothing is generated, so a drafter would only take memory.
    with LLM(model, notify=print_status, **load_kwargs) as llm:
        result = llm.perplexity(text, **perplexity_kwargs)
    if as_json:
        print_json(asdict(result))
    else:
        estimate = f"{result.perplexity:.4f} ± {result.standard_error:.4f}"
        print_line(f"Perplexity {estimate}, over {result.scored_tokens} tokens")
