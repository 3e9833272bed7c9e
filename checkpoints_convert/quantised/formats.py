"""Which quantised format a Hugging Face folder is in, and what its settings promise."""

from collections.abc import Mapping
from pathlib import Path

from checkpoints_convert.config import ModelConfig
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.quantised.awq import Awq
from checkpoints_convert.quantised.compressed_tensors import CompressedTensors
from checkpoints_convert.quantised.fp8 import Fp8
from checkpoints_convert.quantised.gptq import Gptq
from checkpoints_convert.quantised.reading import REMEDY, Format, Module
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.settings import Settings
from checkpoints_convert.shapes import MATRICES, layer_shapes, shared_shapes

GPTQ_FILE = "quantize_config.json"  # where early GPTQ releases keep their settings
CONFIG_KEYS = ("quantization_config", "compression_config")
_MODELOPT_FILE = "hf_quant_config.json"
FORMAT_FILES = (GPTQ_FILE, _MODELOPT_FILE)  # all that `read_format` opens


def read_format(folder: Path, settings: Settings, dtype: str) -> Format | None:
    """`settings` are those of config.json, and `dtype` is the model's."""
    if settings.get("quantization"):
        raise settings.unsupported("quantization", "weights quantised for MLX", REMEDY)
    if key := next((key for key in CONFIG_KEYS if settings.get(key)), None):
        return _by_method(settings.section(key), None, dtype)
    if (folder / GPTQ_FILE).exists():
        return _by_method(Settings.read(folder / GPTQ_FILE), "gptq", dtype)
    if (folder / _MODELOPT_FILE).exists():
        raise Settings.read(folder / _MODELOPT_FILE).unsupported("quantization", "ModelOpt's weights", REMEDY)
    return None


def declared_schemes(stored_as: Format, config: ModelConfig) -> Schemes | None:
    family = FAMILIES[config.family]
    shapes = layer_shapes(config)

    def layer(index: int) -> dict[str, Scheme]:
        names = {name: family.layer_names.get(name) or family.layer_names["qkv"] for name in MATRICES if name in shapes}
        if config.experts:
            names |= {name: f"mlp.experts.0.{name}_proj.weight" for name in ("gate", "up", "down")}
        return declared({name: Module(f"model.layers.{index}.{names[name]}", shapes[name]) for name in names})

    def declared(modules: Mapping[str, Module]) -> dict[str, Scheme]:
        return {name: scheme for name, module in modules.items() if (scheme := stored_as.declared(module))}

    table = shared_shapes(config)["embedding"]
    tables = {"embedding": Module(family.shared_names["embedding"], table, "embedding")}
    if not config.tied_embeddings:
        tables["head"] = Module(family.shared_names["head"], table, "head")
    return Schemes.of(declared(tables), map(layer, range(config.layers)))


def _by_method(settings: Settings, default: str | None, dtype: str) -> Format:
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        default = "bitsandbytes"  # whose early configs name no method
    match method := settings.text("quant_method", default).lower():
        case "awq":
            return Awq(settings)
        case "gptq":
            return Gptq(settings)
        case "fp8":
            return Fp8(settings)
        case "compressed-tensors" | "compressed_tensors" | "sparseml":
            return CompressedTensors(settings, dtype)
    algorithm = f" in {settings.get('quant_algo')}" if settings.get("quant_algo") else ""
    raise settings.unsupported("quant_method", f"weights quantised by {method}{algorithm}", REMEDY)
