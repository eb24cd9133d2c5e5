"""`overspill pack`, `overspill export` and `overspill keygen`: the commands for packed stores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from overspill import store_api
from overspill.cli.flags import ModelArgument
from overspill.cli.output import print_status

_OutputDirectoryArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")]
_KeyFileOption = Annotated[Path | None, typer.Option(help="The key with which the store's weights are encrypted.")]
_MemoryOption = Annotated[str | None, typer.Option(help="Limit on the process's peak memory.")]


def pack_model(
    model: ModelArgument,
    output_directory: _OutputDirectoryArgument,
    key_file: _KeyFileOption = None,
    memory: _MemoryOption = None,
) -> None:
    """Convert a model to a packed store, whose experts can be updated and encrypted."""
    with _show_progress_bar("Packing") as update_progress:
        store_api.pack(
            model, output_directory, key_file=key_file, memory=memory, notify=print_status, progress=update_progress
        )


def export_store(
    store: Annotated[Path, typer.Argument(help="The directory of a packed store.")],
    output_directory: _OutputDirectoryArgument,
    key_file: _KeyFileOption = None,
    memory: _MemoryOption = None,
) -> None:
    """Convert a packed store back to unencrypted checkpoint files, including its updates."""
    with _show_progress_bar("Exporting") as update_progress:
        store_api.export(store, output_directory, key_file=key_file, memory=memory, progress=update_progress)


def generate_key_file(file: Annotated[Path, typer.Argument(help="The key file to create.")]) -> None:
    """Generate a key file. An encrypted store cannot be read without its key, so keep a backup."""
    store_api.keygen(file)


@contextmanager
def _show_progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback. The bar appears at the first call, so an earlier error is still a single line."""
    columns = (description, BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
    progress_bar = Progress(*columns, console=Console(stderr=True))
    task_id = progress_bar.add_task(description)

    def update_progress(completed_bytes: int, total_bytes: int) -> None:
        progress_bar.start()
        progress_bar.update(task_id, completed=completed_bytes, total=total_bytes)

    try:
        yield update_progress
    finally:
        if progress_bar.live.is_started:
            progress_bar.stop()
