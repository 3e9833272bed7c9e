"""A capped folder of checksummed records, which several processes may share. It knows nothing of KV."""

from offload.disk.folder import DiskCounters, DiskFolder, Records
from offload.disk.format import Record
from offload.disk.space import default_max_bytes

__all__ = ["DiskCounters", "DiskFolder", "Record", "Records", "default_max_bytes"]
