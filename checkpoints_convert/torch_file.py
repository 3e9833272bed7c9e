"""Reads a PyTorch .bin file, weights only: nothing in it is run."""

import pickle
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints_convert.errors import CheckpointError, damaged
from checkpoints_convert.lfs import refuse_lfs_pointer
from checkpoints_convert.stored import STORED_DTYPES, StoredTensor


def list_torch_tensors(path: Path) -> dict[str, StoredTensor]:
    return {
        name: StoredTensor(path, tuple(tensor.shape), _dtype(tensor), partial(_load, path, name))
        for name, tensor in _open(path).items()
    }


def import_torch(needed_for: object) -> Any:
    try:
        import torch
    except ImportError as error:
        raise CheckpointError(
            f"{needed_for} is in PyTorch's format, which needs torch. In a clone, run `pip install '.[torch]'`."
        ) from error
    # Older releases can be made to run code in spite of weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":  # torch compares these as versions, not as text.
        raise CheckpointError(f"torch {torch.__version__} cannot read {needed_for} safely. Install torch 2.6 or later.")
    return torch


def _open(path: Path) -> dict[str, Any]:
    torch = import_torch(path)
    try:
        refuse_lfs_pointer(path)
        # The format from before PyTorch 1.6 is no zip archive, and cannot be mapped.
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise damaged(path, "it holds something other than weights, and a checkpoint's code is never run") from error
    except Exception as error:  # torch raises many kinds for a damaged file.
        raise damaged(path, f"it is truncated or damaged ({str(error).partition('. ')[0]})") from error
    if not isinstance(tensors, dict):
        raise damaged(path, "it does not hold named tensors")
    return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, torch.Tensor)}


def _load(path: Path, name: str) -> np.ndarray:
    # Opened anew for each tensor, so that the pages read are let go with the array.
    tensor = _open(path)[name].detach().contiguous()
    raw = tensor.reshape(-1).view(import_torch(path).uint8).numpy()  # NumPy has no bfloat16 that torch knows.
    return raw.view(STORED_DTYPES[_dtype(tensor)]).reshape(tensor.shape)


def _dtype(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
