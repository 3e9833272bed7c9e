"""Mends JAX's cache of compiled programs, which never replaces an entry that a kill or a full disk cut short."""

import logging
import threading
import warnings
from pathlib import Path

import jax
from jax._src import compilation_cache, config  # nothing public reads an entry, or reports a bad one to one thread

_log = logging.getLogger("specstream")
_mending = threading.Lock()
_unusable: set[str] = set()  # folders that are full, or not ours to write


def compile_mending_cache(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    if not (folder := jax.config.values["jax_compilation_cache_dir"]) or folder in _unusable:
        return lowered.compile()
    try:
        with config.raise_persistent_cache_errors(True):
            return lowered.compile()
    except OSError as error:
        _unusable.add(folder)
        _log.warning("The compilation cache in %s fails (%s), so later starts may compile anew.", folder, error)
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    except Exception:  # Of many kinds. One that is not the cache's comes again below.
        with _mending:
            if removed := sum(map(_remove_if_damaged, Path(folder).glob("*-cache"))):
                _log.warning("Removed %d damaged entries from the compilation cache in %s.", removed, folder)
    return lowered.compile()


def _remove_if_damaged(entry: Path) -> bool:
    try:
        if compilation_cache.decompress_executable(entry.read_bytes()):
            return False
    except OSError:
        return False
    except Exception:  # whichever its library of compression raises
        pass
    try:
        entry.unlink()
    except OSError:
        return False
    return True
