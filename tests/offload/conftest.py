import contextlib

import pytest

from offload.disk import DiskFolder
from tests.offload.disk_records import MODEL


@pytest.fixture
def opened(tmp_path):
    """Each call opens the folder anew, as another process would."""
    with contextlib.ExitStack() as stack:

        def open_records(max_bytes=None, fingerprint=MODEL, **options):
            folder = stack.enter_context(contextlib.closing(DiskFolder(tmp_path, max_bytes, **options)))
            return folder.records(fingerprint, {"model": "tiny"})

        yield open_records
