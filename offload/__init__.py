"""Where KV lives and how it moves: the page pool, offloaded chunks in pinned host memory, and staging."""

from offload.cache import KVCache, Tiering
from offload.history import Chunk, History, PrefixKeys
from offload.layout import KVLayout, read_tokens, write_tokens
from offload.packing import PACKABLE
from offload.quantised_copies import SINK_TOKENS
from offload.staging import Staging, staging_bytes
from offload.store import KVStore

__all__ = [
    "PACKABLE",
    "SINK_TOKENS",
    "Chunk",
    "History",
    "KVCache",
    "KVLayout",
    "KVStore",
    "PrefixKeys",
    "Staging",
    "Tiering",
    "read_tokens",
    "staging_bytes",
    "write_tokens",
]
