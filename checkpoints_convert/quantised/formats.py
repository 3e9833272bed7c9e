"""Which quantised format a Hugging Face folder is in, and what its settings promise."""

from collections.abc import Collection, Mapping
from pathlib import Path

from checkpoints_convert.hf_layout import Layout, Place
from checkpoints_convert.quantised.awq import Awq
from checkpoints_convert.quantised.compressed_tensors import CompressedTensors
from checkpoints_convert.quantised.fp8 import Fp8
from checkpoints_convert.quantised.gptq import Gptq
from checkpoints_convert.quantised.reading import REMEDY, Format, Module
from checkpoints_convert.quantised.scheme import Scheme, Schemes
from checkpoints_convert.settings import Settings
from checkpoints_convert.shapes import MATRICES, TABLES

GPTQ_FILE = "quantize_config.json"  # where early GPTQ releases keep their settings
CONFIG_KEYS = ("quantization_config", "compression_config")
_PLAIN_ENDINGS = (".weight", ".bias", "_proj")  # The last is that of stacked experts.
_MODELOPT_FILE = "hf_quant_config.json"
FORMAT_FILES = (GPTQ_FILE, _MODELOPT_FILE)  # all that `read_format` opens


def config_key(settings: Settings) -> str | None:
    """The section of config.json that describes the quantisation, if there is one."""
    return next((key for key in CONFIG_KEYS if settings.get(key)), None)


def read_format(folder: Path, settings: Settings, dtype: str) -> Format | None:
    """`settings` are those of config.json, and `dtype` is the model's."""
    if settings.get("quantization"):
        raise settings.unsupported("quantization", "weights quantised for MLX", REMEDY)
    if key := config_key(settings):
        return _by_method(settings.section(key), None, dtype)
    if (folder / GPTQ_FILE).exists():
        return _by_method(Settings.read(folder / GPTQ_FILE), "gptq", dtype)
    if (folder / _MODELOPT_FILE).exists():
        raise Settings.read(folder / _MODELOPT_FILE).unsupported("quantization", "ModelOpt's weights", REMEDY)
    return None


def declared_schemes(stored_as: Format, layout: Layout, tensor_names: Collection[str] | None = None) -> Schemes | None:
    """Skip lists omit modules or spell them otherwise, so `tensor_names` overrule them if they are known."""
    with_scales = {name.rpartition(".")[0] for name in tensor_names or () if not name.endswith(_PLAIN_ENDINGS)}

    def may_be_quantised(module: Module) -> bool:
        stack = module.name.partition(".experts.")[0] + ".experts"
        return tensor_names is None or module.name in with_scales or stack in with_scales

    def declared(places: Mapping[str, Place], names: Collection[str]) -> dict[str, Scheme]:
        modules = {
            name: place.module for name, place in places.items() if name in names and may_be_quantised(place.module)
        }
        return {name: scheme for name, module in modules.items() if (scheme := stored_as.declared(module))}

    shared = declared(layout.shared(), TABLES)
    layers = (declared(layout.layer(index), MATRICES) for index in range(layout.config.layers))
    return Schemes.of(shared, layers, declared(layout.mtp(), MATRICES) if layout.config.has_mtp else None)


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
