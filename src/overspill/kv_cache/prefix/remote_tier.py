"""The tier for KV that is sent to, or received from, another engine."""

from collections.abc import Sequence
from typing import IO, NamedTuple, override

from overspill.kv_cache.block_pool import IndexArray
from overspill.kv_cache.prefix.host_tier import HostPrefixTier
from overspill.kv_cache.prefix.page_format import decrypt_page, encrypt_page
from overspill.kv_cache.transfer import FailedEvent, KvTier, view_blocks
from overspill.memory.arena import MemoryRange
from overspill.memory.events import CompletedEvent, Event


class RemotePage(NamedTuple):
    """One page of a transfer between two engines."""

    name: str  # It is authenticated with the data, so a page cannot be replayed at another index in the transfer.
    cipher_key: bytes
    layers: IndexArray  # The layer of each block.
    stream: IO[bytes]  # The encrypted page is written to this, or read from it.


class RemoteTier(KvTier[RemotePage]):
    """Converts between blocks and encrypted pages, on the calling thread. The engine's KV connector transports them."""

    def __init__(self, host_tier: HostPrefixTier | None) -> None:
        """`host_tier` stages the blocks if they are on a GPU, and is None otherwise."""
        self._host_tier = host_tier

    @override
    def store(self, location: RemotePage, blocks: Sequence[MemoryRange]) -> Event:
        if self._host_tier is None:
            _write_page(location, blocks)
        else:
            with self._host_tier.allocate_staging_blocks(location.layers) as staging_blocks:
                self._host_tier.copy_blocks(staging_blocks, blocks).wait()
                _write_page(location, staging_blocks)
        return CompletedEvent()

    @override
    def load(self, location: RemotePage, blocks: Sequence[MemoryRange]) -> Event:
        if self._host_tier is None:
            is_authentic = _read_page(location, blocks)
        else:
            with self._host_tier.allocate_staging_blocks(location.layers) as staging_blocks:
                is_authentic = _read_page(location, staging_blocks)
                if is_authentic:
                    self._host_tier.copy_blocks(blocks, staging_blocks).wait()
        return CompletedEvent() if is_authentic else FailedEvent("a KV page from another engine failed authentication")


def _write_page(page: RemotePage, host_blocks: Sequence[MemoryRange]) -> None:
    page.stream.writelines(encrypt_page(page.name, page.cipher_key, view_blocks(host_blocks)))


def _read_page(page: RemotePage, host_blocks: Sequence[MemoryRange]) -> bool:
    return decrypt_page(page.name, page.cipher_key, page.stream, view_blocks(host_blocks))
