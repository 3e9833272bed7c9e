"""Which files of a Hugging Face folder hold its weights."""

from pathlib import Path, PurePosixPath

from checkpoints_convert.errors import CheckpointError, damaged
from checkpoints_convert.hf_config import read_settings
from checkpoints_convert.quantised.formats import GPTQ_FILE
from checkpoints_convert.safetensors_file import list_safetensors
from checkpoints_convert.settings import Settings
from checkpoints_convert.stored import StoredTensor, same_values
from checkpoints_convert.torch_file import list_torch_tensors

WEIGHTS_KEY = "transformers_weights"

# In transformers' order of preference.
_ENTRIES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def entry_names(folder: Path) -> tuple[str, ...]:
    """The files that may hold the weights or their index. Of those that exist, the first counts."""
    config = read_settings(folder)
    if config.get(WEIGHTS_KEY) is None:
        return (*_ENTRIES, *_gptq_entries(folder))
    name = config.text(WEIGHTS_KEY)
    if _leaves_folder(name) or not name.endswith((".safetensors", ".safetensors.index.json")):
        raise config.invalid(WEIGHTS_KEY, "a .safetensors or .safetensors.index.json file in the model's folder")
    return (str(PurePosixPath(name)),)


def _gptq_entries(folder: Path) -> list[str]:
    """AutoGPTQ names its file after its settings."""
    if not (folder / GPTQ_FILE).exists():
        return []
    settings = Settings.read(folder / GPTQ_FILE)
    usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g"
    name = settings.text("model_file_base_name", usual) + ".safetensors"
    return [] if _leaves_folder(name) or name in _ENTRIES else [name]


def no_weights(model: object, folder: Path) -> CheckpointError:
    return CheckpointError(f"{model} has no weights. It needs {' or '.join(entry_names(folder))}.")


def find_entry(folder: Path) -> str | None:
    return next((name for name in entry_names(folder) if (folder / name).exists()), None)


def shard_names(folder: Path, entry: str) -> list[str]:
    """The files that `entry` stands for: those it lists if it is an index, or else itself."""
    if not entry.endswith(".json"):
        return [entry]
    return sorted(set(_read_index(folder / entry).values()))


def list_file(path: Path) -> dict[str, StoredTensor]:
    return list_safetensors(path) if path.suffix == ".safetensors" else list_torch_tensors(path)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the model, by the checkpoint's own name. Reads only headers."""
    entry = find_entry(folder)
    if entry is None:
        raise no_weights(folder, folder)
    if not entry.endswith(".json"):
        return list_file(folder / entry)
    names = shard_names(folder, entry)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise CheckpointError(
            f"{folder} lacks {len(missing)} of the {len(names)} shards that {entry} lists: "
            f"{', '.join(missing[:3])}{', ...' if missing[3:] else ''}. Download the model again."
        )
    shards = {name: list_file(folder / name) for name in names}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    # Of two shards that hold a tensor, transformers takes the last, whichever the index names.
    for name, file in _read_index(folder / entry).items():
        listed = shards[file].get(name)
        if listed and listed is not tensors[name] and not same_values(listed, tensors[name]):
            raise CheckpointError(
                f"{entry} puts {name} in {file}, but {tensors[name].path} holds it too, with other values. "
                "Remove the wrong copy, or download the model again."
            )
    return tensors


def tensor_names(folder: Path) -> set[str] | None:
    """None if the folder does not tell: a plan needs no weights, so they may be absent, or Git LFS pointers."""
    entry = find_entry(folder)
    if entry is None:
        return None
    try:
        return set(_read_index(folder / entry) if entry.endswith(".json") else list_file(folder / entry))
    except CheckpointError:
        return None


def _read_index(path: Path) -> dict[str, str]:
    index = Settings.read(path).section("weight_map")
    if not index.values:
        raise damaged(path, "it has no weight_map")
    files = {name: index.text(name) for name in index.values}
    for file in set(files.values()):
        if _leaves_folder(file):
            raise damaged(path, f"the shard {file} lies outside the model's folder")
    return files


def _leaves_folder(name: str) -> bool:
    path = PurePosixPath(name)
    return path.is_absolute() or ".." in path.parts
