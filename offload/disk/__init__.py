"""A capped folder of checksummed records, which several processes may share. It knows nothing of KV."""

from offload.disk.folder import DiskCounters, DiskFolder, Records
from offload.disk.format import Record

__all__ = ["DiskCounters", "DiskFolder", "Record", "Records"]
