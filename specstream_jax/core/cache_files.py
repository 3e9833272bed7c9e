"""Names and writes the small files that are kept with the compiled programs, which processes share."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any


def write_json(path: Path, content: Any) -> None:
    """Whole or not at all, since another process may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(json.dumps(content, separators=(",", ":")).encode())
    os.chmod(file.name, 0o644)
    os.replace(file.name, path)


def digest(facts: object) -> str:
    """For a file's name."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
