"""`overspill serve`: starts the HTTP server."""

import os

from overspill.cli.flags import ModelArgument, OptionValues, add_option_flags
from overspill.cli.output import print_status
from overspill.config.load import LoadOptions
from overspill.config.sampling import ChatParams
from overspill.server.config import API_KEY_ENV_VAR, DEFAULT_SAMPLING_NAMES, ServeOptions


@add_option_flags("load_kwargs", LoadOptions, help_panel="Loading")
@add_option_flags("sampling_kwargs", ChatParams, help_panel="Defaults for requests", names=DEFAULT_SAMPLING_NAMES)
@add_option_flags("serve_kwargs", ServeOptions, help_panel="Serving")
def serve_model(
    model: ModelArgument, *, serve_kwargs: OptionValues, load_kwargs: OptionValues, sampling_kwargs: OptionValues
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, Prometheus metrics and a dashboard."""
    # Imported here, because the server's libraries would otherwise use memory from every other command's budget.
    from overspill.server.launcher import run_server

    environment_api_keys = os.environ.get(API_KEY_ENV_VAR, "").split()
    options = ServeOptions.from_dict({"api_key": environment_api_keys} | serve_kwargs)
    run_server(model, options, load_kwargs, sampling_kwargs, print_status)
