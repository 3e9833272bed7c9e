"""Runs a notebook in a fresh kernel of this Python, into .build/. Fails if a cell does, or if nothing is plotted."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebook", type=Path)
    path = parser.parse_args().notebook
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        NotebookClient(notebook, kernel, timeout=1200).execute(cleanup_kc=True)
    Path(".build").mkdir(exist_ok=True)
    nbformat.write(notebook, Path(".build", path.name))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    print("".join(output.text for output in outputs if output.get("name") == "stdout"))
    return int(not any("image/png" in output.get("data", ()) for output in outputs))


if __name__ == "__main__":
    sys.exit(main())
