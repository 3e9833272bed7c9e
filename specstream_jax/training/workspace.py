"""What an unfinished training keeps beside its output, so that the same command goes on from there."""

import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from specstream_jax.files.journal import Journal

VERSION = 1


class Workspace:
    """A journal of the settings and the model's own completions, and the latest state."""

    def __init__(self, output: Path, run: Mapping[str, Any]) -> None:
        self.folder = output.with_name(f"{output.name}.unfinished")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"Cannot write {self.folder}: {error.strerror}. Choose another output.") from None
        self._journal = Journal(self.folder / "journal.jsonl", "specstream_training", VERSION)
        self._state = self.folder / "state.npz"
        try:
            self._journal.begin(run)
        except BaseException:
            self.close()
            raise
        if not self._journal.records:
            self._state.unlink(missing_ok=True)
        self.completions = {
            record["prompt"]: tuple(record["completion"]) for record in self._journal.records if "prompt" in record
        }

    def add_completion(self, prompt: int, completion: list[int]) -> None:
        """`prompt` is its place among those that need one."""
        self._journal.add({"prompt": prompt, "completion": completion})
        self.completions[prompt] = tuple(completion)

    def save(self, steps_done: int, state: Any) -> None:
        self._journal.add({"saving": steps_done})
        partial = self._state.with_suffix(".partial")
        try:
            with partial.open("wb") as file:
                np.savez(file, steps_done, *jax.device_get(jax.tree.leaves(state)))
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self._state)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise OSError(f"Cannot write {partial}: {error.strerror}. Mend that, and run again to go on.") from None

    def restore(self, fresh: Any) -> tuple[int, Any]:
        """The steps done and the state after them, laid out like `fresh`."""
        if not self._state.exists():
            return 0, fresh
        try:
            with np.load(self._state) as saved:
                steps_done, *leaves = saved.values()
            state = jax.tree.unflatten(jax.tree.structure(fresh), leaves)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._state} is damaged ({error}). Delete it to train from the first step.") from None
        return int(steps_done), jax.device_put(state, jax.tree.map(lambda leaf: leaf.sharding, fresh))

    def close(self) -> None:
        self._journal.close()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
