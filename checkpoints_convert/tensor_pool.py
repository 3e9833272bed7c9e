"""A checkpoint's tensors, handed out by name, so that none is missed and none is left over."""

from collections.abc import Collection, Mapping
from pathlib import Path

from checkpoints_convert.config import DTYPES
from checkpoints_convert.errors import CheckpointError, first_of
from checkpoints_convert.shapes import Shape
from checkpoints_convert.stored import StoredTensor

_REMEDY = "Check that config.json belongs to these weights"


class TensorPool:
    def __init__(self, folder: Path, tensors: Mapping[str, StoredTensor]) -> None:
        self.folder = folder
        self.tensors = tensors
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shapes: Shape, dtypes: Collection[str] = DTYPES) -> StoredTensor:
        """It must have one of the shapes, and one of the types."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}. {_REMEDY}, or download the model again.")
        if tensor.dtype not in dtypes:
            raise CheckpointError(
                f"Not supported: {tensor.dtype} weights ({name} in {tensor.path}), where config.json implies "
                f"{' or '.join(dtypes)}. {_REMEDY}, and that it has their quantization_config if they are quantised."
            )
        if tensor.shape not in shapes:
            raise CheckpointError(
                f"{name} in {tensor.path} has shape {list(tensor.shape)}, but config.json implies {list(shapes[0])}. "
                f"{_REMEDY}."
            )
        self.unused.discard(name)
        return tensor

    def pass_over(self, *names: str) -> None:
        """For tensors that do not change the result, if they are there at all."""
        self.unused.difference_update(names)

    def refuse_unused(self, prefixes: tuple[str, ...]) -> None:
        unused = sorted(name for name in self.unused if name.startswith(prefixes) and "rotary_emb" not in name)
        if unused:
            raise CheckpointError(
                f"{self.folder} holds the tensor {first_of(unused)}, which the model in config.json has no place for. "
                f"{_REMEDY}."
            )
