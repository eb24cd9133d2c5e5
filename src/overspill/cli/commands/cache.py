"""`overspill cache list` and `overspill cache clear`: manage the KV pages that --persist has saved."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from overspill.cli.output import print_line, print_status
from overspill.errors import InputError
from overspill.kv_cache.prefix import directory_backend
from overspill.kv_cache.prefix.storage_config import get_page_directory
from overspill.paths import get_cache_directory
from overspill.sizes import format_size
from overspill.storage import page_files

_CacheDirOption = Annotated[Path | None, typer.Option(help="Default: the user's cache directory.")]


def list_cache(cache_dir: _CacheDirOption = None) -> None:
    """Print one line per model: the size of its saved KV, the number of pages, and the time of the last use."""
    page_directory = get_page_directory(get_cache_directory(cache_dir))
    pages_by_model = defaultdict(list)
    with _convert_os_error(page_directory):
        for last_use_ns, size_bytes, path in page_files.list_pages(page_directory):
            pages_by_model[path.parent.name].append((last_use_ns, size_bytes))
    for model_name, pages in sorted(pages_by_model.items()):
        total_size = format_size(sum(size_bytes for _, size_bytes in pages))
        last_use_time = datetime.fromtimestamp(max(last_use_ns for last_use_ns, _ in pages) / 1e9)
        print_line(f"{model_name}\t{total_size}\t{len(pages)} pages\t{last_use_time:%Y-%m-%d %H:%M}")
    if not pages_by_model:
        print_status(f"No KV is kept in {page_directory}")


def clear_cache(cache_dir: _CacheDirOption = None) -> None:
    """Delete the saved KV of every model. Compiled kernels and the encryption key are kept."""
    cache_directory = get_cache_directory(cache_dir)
    page_directory = get_page_directory(cache_directory)
    with _convert_os_error(page_directory):
        total_bytes = sum(size_bytes for _, size_bytes, _ in page_files.list_pages(page_directory))
        directory_backend.remove_all_pages(cache_directory)
    print_status(f"Removed {format_size(total_bytes)} from {page_directory}")


@contextmanager
def _convert_os_error(page_directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot use {page_directory}: {error.strerror or error}") from error
