"""Where KV lives and how it moves: the page pool, offloaded chunks in pinned host memory, and staging."""

from offload.cache import KVCache
from offload.chunk_store import ChunkStore
from offload.draft_copy.directory import Directory
from offload.draft_copy.refresh import PROBE_ROWS, Probes, Refresh, Visit, refresh_program
from offload.draft_copy.table import SINK_TOKENS, CopyShape, Holdings, Table
from offload.history import Chunk, History, PrefixKeys, offloaded_chunks
from offload.layout import KVLayout, read_tokens, write_tokens
from offload.movers import BY_LAYER, Offloading
from offload.packing import PACKABLE
from offload.placement import Tiering
from offload.staging import NO_COPY, Buffer, Copy, Link, Staging, fetch, fetch_program, staging_bytes
from offload.state.layout import StateLayout, StateShape
from offload.state.store import state_programs
from offload.store import HostCopy, KVStore
from offload.tier.draining import Drain
from offload.tier.tier import Tier

__all__ = [
    "BY_LAYER",
    "NO_COPY",
    "PACKABLE",
    "PROBE_ROWS",
    "SINK_TOKENS",
    "Buffer",
    "Chunk",
    "ChunkStore",
    "Copy",
    "CopyShape",
    "Directory",
    "Drain",
    "History",
    "Holdings",
    "HostCopy",
    "KVCache",
    "KVLayout",
    "KVStore",
    "Link",
    "Offloading",
    "PrefixKeys",
    "Probes",
    "Refresh",
    "Staging",
    "StateLayout",
    "StateShape",
    "Table",
    "Tier",
    "Tiering",
    "Visit",
    "fetch",
    "fetch_program",
    "offloaded_chunks",
    "read_tokens",
    "refresh_program",
    "staging_bytes",
    "state_programs",
    "write_tokens",
]
