"""The interface between the encrypted page store and the files that hold its pages."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import IO, Protocol


class PageBackend(Protocol):
    """Stores named byte strings within a disk quota that all processes using the cache directory share.

    A page that cannot be written or read, or does not fit, raises `OSError`. One thread may call `open_for_read` and
    `remove_page` while another calls any method.
    """

    def __contains__(self, name: str) -> bool:
        """Return whether the page was stored as of the last `refresh`. Reading it can still fail."""

    def open_for_write(self, name: str, size_bytes: int) -> AbstractContextManager[IO[bytes]]:
        """Provide an unbuffered file for exactly `size_bytes`, after evicting older pages if necessary.

        The page exists only if the `with` block ends without an exception.
        """

    def open_for_read(self, name: str) -> AbstractContextManager[IO[bytes]]:
        """Provide a file that is positioned at the start of the page. Other data may follow the page."""

    def remove_page(self, name: str) -> None:
        """Remove the page, if it exists."""

    def refresh_index(self) -> None:
        """Detect the pages that other processes have stored or evicted."""

    def touch_pages(self, names: Iterable[str]) -> None:
        """Mark the pages as used, in order, so that the last is the most recently used."""

    def shrink(self, size_bytes: int) -> bool:
        """Return about `size_bytes` of this process's own reservation to the quota. Return False if it has none."""

    def close(self) -> None:
        """Release all resources. Temporary pages are deleted."""
