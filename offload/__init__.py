"""Where KV lives and how it moves: the page pool, sealed chunks in pinned host memory, and staging."""

from offload.cache import KVCache, Tiering
from offload.coarse_copies import SINK_TOKENS
from offload.devices import AXIS, Devices, Program, Spec, compile_together
from offload.history import Chunk, History, PrefixKeys
from offload.layout import KVLayout, read_tokens, write_tokens
from offload.packing import PACKABLE
from offload.staging import Staging, staging_bytes
from offload.store import KVStore

__all__ = [
    "AXIS",
    "PACKABLE",
    "SINK_TOKENS",
    "Chunk",
    "Devices",
    "History",
    "KVCache",
    "KVLayout",
    "KVStore",
    "PrefixKeys",
    "Program",
    "Spec",
    "Staging",
    "Tiering",
    "compile_together",
    "read_tokens",
    "staging_bytes",
    "write_tokens",
]
