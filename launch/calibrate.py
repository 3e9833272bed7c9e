"""Measure how a draft and its target share the GPUs, and write a profile for --draft_profile."""

import contextlib
import dataclasses
from pathlib import Path

from absl import flags

from launch import console, flag_sets
from specstream_jax.core import checks
from specstream_jax.core.options import Options
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.files.requests import RequestFile

_NOT_HERE = ("drafter", "draft_placement", "draft_mode", "draft_address", "draft_key", "draft_tpcs", "draft_profile")


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options, without=_NOT_HERE)
    flag_sets.define(values, "input", None, "JSON Lines of typical requests, which run together.")
    flag_sets.define(values, "output", None, "The profile to write, as JSON. Its plot goes beside it, as a PNG.")
    flag_sets.define(values, "tpcs", None, "The allocations to try, such as 18,34,54. By default six, up to all.")


def run(values: flags.FlagValues) -> None:
    options = dataclasses.replace(flag_sets.options(values), draft_placement="process")
    if not values.input or not values.output:
        raise ValueError("Give --input and --output.")
    output = Path(values.output).expanduser()
    picture = output.with_name(f"{output.stem}.png")
    if output.exists() or picture.exists() or picture == output or not output.parent.is_dir():
        raise ValueError(
            f"{output} and {picture} must be two new files in a folder that exists. Choose another --output."
        )
    checks.need_extra("bench", "The plot", "matplotlib")
    parts = values.tpcs.split(",") if values.tpcs else []
    sweep = [checks.integer("Each of tpcs", int(part) if part.strip().isdecimal() else part, 1) for part in parts]
    if not (requests := list(RequestFile(values.input, SamplingParams(max_tokens=128, seed=0)))):
        raise ValueError(f"{values.input} holds no requests. Write one JSON object on each line.")
    from specstream_jax.api.llm_engine import LLMEngine
    from specstream_jax.bench.calibration import calibrate, plot_profile, summary

    with contextlib.closing(LLMEngine(options)) as llm_engine:
        profile = calibrate(llm_engine, list(requests), sweep)
    profile.write(output)
    plot_profile(profile, picture)
    print(f"{'TPCs':>10}{'step ms':>10}{'slowdown %':>12}{'tokens/s':>10}")
    for allocation in profile.allocations:
        print("{:>10}{:10.1f}{:12.1f}{:10.1f}".format(allocation.tpcs or "uncapped", *summary(allocation)))
    print(f"{'no overlap':>10}{profile.serial_tokens_per_s:32.1f}")
    console.say(f"Wrote {output} and {picture}. The default allocation is {profile.default_tpcs or 'uncapped'}.")
