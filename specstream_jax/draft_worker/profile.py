"""What `specstream calibrate` measured, as a versioned JSON file."""

from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from specstream_jax.core.text_files import read_text
from specstream_jax.draft_worker.admission import Estimate, Regime

VERSION = 1

Amount = Annotated[float, Meta(ge=0)]


class Record(Struct):
    regime: Regime
    step_seconds: Amount
    step_cost_seconds: Amount
    verify_seconds: Amount
    slowdown: Amount  # of the target, with every step that fits its window admitted


class Allocation(Struct):
    tpcs: int | None  # None where the draft cannot be capped
    decode_tokens_per_s: Amount
    records: list[Record]


class Profile(Struct, kw_only=True):
    version: int = VERSION
    model: str
    draft_model: str
    quantization: str | None = None  # the option, which changes the model's speed under the same name
    device: str
    default_tpcs: int | None
    serial_tokens_per_s: Amount
    allocations: Annotated[list[Allocation], Meta(min_length=1)]

    def estimates(self, tpcs: int | None) -> dict[Regime, Estimate]:
        nearest = min(self.allocations, key=lambda allocation: abs((allocation.tpcs or 0) - (tpcs or 0)))
        return {record.regime: Estimate(record.step_seconds, record.step_cost_seconds) for record in nearest.records}

    def write(self, path: Path) -> None:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class _Versioned(Struct):
    version: int


def read_profile(path: str) -> Profile:
    text = read_text(path)
    try:
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise ValueError(f"{path} is a profile of version {version}, and this release reads {VERSION}. Upgrade it.")
        return msgspec.json.decode(text, type=Profile)
    except msgspec.DecodeError as error:
        raise ValueError(f"{path} is no draft profile ({error}). Write one with `specstream calibrate`.") from None
