"""What an unfinished training keeps beside its output, so that the same command goes on from there."""

import contextlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from specstream_jax.files.journal import Journal, another_run, first_difference, replacing

VERSION = 1
_KIND = "specstream_training"
_JOURNAL_FILE = "journal.jsonl"


class Progress(NamedTuple):
    done: int
    steps: int
    settings: Mapping[str, Any]
    # As in `TrainedStreams`. Release 0.1.0 saved neither.
    losses: Sequence[float | None] = ()
    accuracy: Sequence[Mapping[str, Any]] = ()


def began_with(output: Path, name: str) -> Any:
    """A setting of the unfinished training of `output`, if there is one."""
    path = _folder(output) / _JOURNAL_FILE
    if not path.exists():
        return None
    with contextlib.closing(Journal(path, _KIND, VERSION)) as journal:
        return journal.began_with(name)


def _folder(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


class Workspace:
    """A journal of the model's own completions, and the latest state."""

    def __init__(self, output: Path, run: Mapping[str, Any]) -> None:
        self.folder = _folder(output)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"Cannot write {self.folder}: {error.strerror}. Choose another output.") from None
        self._journal = Journal(self.folder / _JOURNAL_FILE, _KIND, VERSION)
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

    def save(self, progress: Progress, state: Any) -> None:
        self._journal.add({"saving": progress.done})  # which binds the journal to its run
        with replacing(self._state) as file:
            np.savez(file, json.dumps(progress._asdict()), *jax.device_get(jax.tree.leaves(state)))

    def saved(self, settings: Mapping[str, Any]) -> tuple[Progress, list[np.ndarray]] | None:
        """With the state's arrays. It must have been learned under these settings."""
        if not self._state.exists():
            return None
        remedy = "delete it to train from the first step, with the completions kept"
        try:
            with np.load(self._state) as saved:
                note, *leaves = saved.values()
            progress = Progress(**json.loads(str(note)))
        except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{self._state} is damaged ({error}): {remedy}.") from None
        if difference := first_difference(progress.settings, settings):
            raise another_run(self._state, difference, remedy)
        return progress, leaves

    def close(self) -> None:
        self._journal.close()

    def remove(self) -> None:
        """Only its own files. The folder stays if the user has put others there."""
        with contextlib.suppress(OSError):
            self._state.unlink(missing_ok=True)
            self._journal.path.unlink()
            self.close()  # NFS keeps a name in the folder for a deleted file that is open
            self.folder.rmdir()
