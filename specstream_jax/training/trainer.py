"""From a file of pairs to a folder of trained streams."""

import contextlib
import dataclasses
import hashlib
import itertools
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from checkpoints_convert import Checkpoint, ModelConfig, Streams
from checkpoints_convert.provenance import public_name
from checkpoints_convert.staging import check_stageable
from checkpoints_convert.streams import fingerprints, write_streams
from pallas_kernels.runtime import Devices
from specstream_jax.api.interrupts import deferring_interrupt
from specstream_jax.api.llm_engine import LLMEngine
from specstream_jax.api.prompts import RequestMaker
from specstream_jax.core.options import Options
from specstream_jax.core.progress import report_progress
from specstream_jax.core.sampling_params import SamplingParams
from specstream_jax.engine import runtime
from specstream_jax.engine.opening import open_models
from specstream_jax.files.requests import RequestFile
from specstream_jax.models import ShardedConfig
from specstream_jax.training.batches import Pack, VocabularySampler, batches, fit_shape, shuffled
from specstream_jax.training.columns import Columns
from specstream_jax.training.forward import read_frozen
from specstream_jax.training.learner import Learner, State
from specstream_jax.training.options import TrainingOptions
from specstream_jax.training.outcome import TrainedStreams, chance_of
from specstream_jax.training.pairs import LONGEST_PAIR, Pair, hold_out, read_pairs
from specstream_jax.training.workspace import Progress, Workspace, began_with

STREAM_RANK, EXIT_RANK, MAIN_RANK = 16, 8, 32
SAVE_SECONDS = 30
_EPOCHS, _FEWEST_STEPS, _REPORTS = 3, 50, 5
_BATCH_TOKENS = {"gpu": 4096, "cpu": 512}  # for each device
_PAIRS = "the pairs' checksum"

_log = logging.getLogger("specstream")


def train(
    options: Options,
    training: TrainingOptions,
    file: RequestFile,
    output: Path,
    columns: Columns | None = None,
    records: Sequence[Any] | None = None,
) -> TrainedStreams:
    """Any `records` take the place of the file's lines."""
    check_stageable(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} exists. Choose another output, or delete it.")
    base, _, tokenizer, template = open_models(options)
    if base.config.recurrent_layers:
        raise ValueError(
            f"Speculative streams do not support {base.config.family}, whose Gated DeltaNet layers keep a state. "
            "It drafts without training: use drafter=auto."
        )
    if base.config.schemes and training.mode == "finetune":
        raise ValueError(
            f"mode=finetune changes the model's weights, and those of {options.model} are quantised. "
            "Use mode=lossless, or fine-tune the plain model and serve it with quantization."
        )
    config = dataclasses.replace(base.config, streams=_streams(base.config, training))
    context = options.max_context or config.context_length
    maker = RequestMaker(base, tokenizer, template, context, context)
    pairs = read_pairs(file, maker, training.own_completions, columns, records)
    if began_with(output, _PAIRS) == _digest(pairs[1:]):  # Release 0.1.0 took a first line in doubt for a header.
        as_begun = dataclasses.replace(columns or Columns(), first_line_is_header=True)
        pairs = read_pairs(file, maker, training.own_completions, as_begun, records)
    if training.mode == "lossless" and any(pair.completion for pair in pairs):
        _log.info("Lossless streams guess what the model says. If that is unlike the file, add --own_completions.")
    base_fingerprints = fingerprints(base)
    checksums = {"the model's checksum": _digest(base_fingerprints), _PAIRS: _digest(pairs)}
    run = {**checksums, "max_tokens": training.max_tokens, "rope_scaling": options.rope_scaling}
    runtime.start_jax(options)
    with contextlib.closing(Workspace(output, run)) as workspace:
        pairs = _completed(pairs, options, training.max_tokens, min(context, LONGEST_PAIR), workspace)
        devices = Devices.first(jax.local_device_count())
        # A CPU is fastest in float32, and gradients vanish in float16.
        narrow = devices.platform == "gpu" and options.dtype_for(config.dtype, bool(config.schemes)) != "float32"
        model = ShardedConfig(config, Devices.first(1), "bfloat16" if narrow else "float32", context)
        if config.schemes:
            _log.info("Training holds the quantised weights in %s, so it needs the plain model's memory.", model.dtype)
        with runtime.explaining_memory("batch_tokens or dtype: each device holds the whole model"):
            state, progress = _learn(model, devices, base, pairs, training, workspace)
            learned = jax.device_get(state.learned)
        assert config.streams
        name = Path(options.model).resolve().name if Path(options.model).is_dir() else public_name(options.model)
        settings: dict[str, Any] = {"model": name, "revision": options.revision, "rope_scaling": options.rope_scaling}
        settings |= {"dtype": model.dtype, "chat": file.prompts_are_messages, "pairs": len(pairs)}
        settings |= {**progress.settings, "steps": progress.steps, "stream_layers": config.streams.layers}
        settings["batch_tokens"] = _batch_tokens(training, devices)
        kept, held = ([pair.completion for pair in part] for part in hold_out(pairs))
        parameters = sum(tensor.size for tensor in learned.values())
        chance = chance_of(kept, held or kept)
        trained = TrainedStreams(output, parameters, settings, progress.losses, progress.accuracy, chance)
        write_streams(output, config.streams, learned, base_fingerprints, name, trained.record())
        workspace.remove()
    if trained.learned_nothing:
        _log.warning(
            "The streams learned nothing: the first is right %.0f%% of the time, and a blind guess %.0f%%. They will "
            "not speed up decoding. Train for more steps, on more prompts, or with another learning_rate.",
            100 * trained.accuracy[-1]["streams"][0],
            100 * trained.chance,
        )
    return trained


def _streams(config: ModelConfig, training: TrainingOptions) -> Streams:
    layers = training.stream_layers or max(1, config.layers // 3)
    if layers >= config.layers:
        raise ValueError(f"stream_layers={layers} leaves none of the model's {config.layers} layers below. Lower it.")
    return Streams(training.streams, layers, STREAM_RANK, EXIT_RANK, MAIN_RANK * (training.mode == "finetune"))


def _batch_tokens(training: TrainingOptions, devices: Devices) -> int:
    return training.batch_tokens or _BATCH_TOKENS[devices.platform] * devices.count


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _completed(pairs: list[Pair], options: Options, max_tokens: int, longest: int, workspace: Workspace) -> list[Pair]:
    """Each distinct prompt that lacks a completion gets the model's likeliest."""
    prompts = list(dict.fromkeys(prompt for prompt, completion in pairs if not completion))
    if missing := [index for index in range(len(prompts)) if index not in workspace.completions]:
        with contextlib.closing(LLMEngine(dataclasses.replace(options, drafter="none", host_kv_bytes=0))) as llm_engine:
            places = {}
            for index in missing:
                params = SamplingParams(temperature=0, max_tokens=min(max_tokens, longest - len(prompts[index])))
                places[llm_engine.requests.make(prompts[index], params)] = index
            for request in llm_engine.run(places):
                if request.error:
                    raise request.error
                workspace.add_completion(places[request], request.result().token_ids)
                report_progress("Completing", len(workspace.completions), len(prompts), "prompt")
    own = [Pair(prompt, workspace.completions[index]) for index, prompt in enumerate(prompts)]
    return [pair for pair in pairs if pair.completion] + own


def _learn(
    model: ShardedConfig,
    devices: Devices,
    base: Checkpoint,
    pairs: Sequence[Pair],
    training: TrainingOptions,
    workspace: Workspace,
) -> tuple[State, Progress]:
    (kept, held), shape = hold_out(pairs), fit_shape(pairs, training.streams)
    packs = devices.count * math.ceil(_batch_tokens(training, devices) / shape.rows / devices.count)
    sites = sum(len(pair.completion) for pair in kept)
    steps = training.steps or max(_FEWEST_STEPS, math.ceil(_EPOCHS * sites / (packs * shape.sites)))
    # The size of a step may change, as it must after memory has run out. Their number may not.
    settings = dataclasses.asdict(dataclasses.replace(training, batch_tokens=None))
    begun, leaves = workspace.saved(settings) or (Progress(0, steps, settings), [])
    done, steps, evaluations = begun.done, begun.steps, list(begun.accuracy)
    losses = list(begun.losses) or [None] * done
    _log.info("Learning from %d pairs for %d steps, on %d %s.", len(kept), steps, devices.count, devices.platform)

    def endless() -> Iterator[Pack]:
        return batches(shuffled(kept, training.seed), shape, packs)

    learner = Learner(model, devices, read_frozen(model, base), next(endless()), steps, training.learning_rate)
    state = learner.first_state(training.seed)
    if leaves:
        state = devices.upload(jax.tree.unflatten(jax.tree.structure(state), leaves))
        _log.info("Resuming after step %d.", done)
    sampler, saved_at = VocabularySampler(kept, model.config.vocab_size, packs * shape.sites), time.monotonic()

    def progress() -> Progress:
        return Progress(done, steps, settings, losses, evaluations)

    def evaluate() -> str:
        following, *streams, early = learner.accuracy(state, batches(held or kept, shape, packs)).tolist()
        evaluations.append({"step": done, "next_token": following, "streams": streams, "early_exit": early})
        return _describe([following, *streams, early], bool(held))

    try:
        for batch in itertools.islice(endless(), done, steps):
            with deferring_interrupt():
                sample = sampler.sample(batch, np.random.default_rng([training.seed, done]))
                state, loss = learner.step(state, done, batch, sample)
                if not math.isfinite(loss):
                    raise ValueError(f"The loss is {loss} at step {done + 1}. Lower learning_rate.")
                losses.append(loss)
                done += 1
            report_progress("Training", done, steps, "step")
            if done % math.ceil(steps / _REPORTS) == 0 or done == steps:
                _log.info("Step %d, loss %.3f. %s", done, loss, evaluate())
            if time.monotonic() - saved_at > SAVE_SECONDS or done == steps:
                workspace.save(progress(), state)
                saved_at = time.monotonic()
    except KeyboardInterrupt:
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):  # a second Ctrl-C cuts a step short
            workspace.save(progress(), state)
            _log.info("Saved step %d. The same command goes on from there.", done)
        raise
    if not evaluations or evaluations[-1]["step"] != steps:  # it was interrupted after its last step
        _log.info("%s", evaluate())
    return state, progress()


def _describe(accuracy: list[float], held_out: bool) -> str:
    following, *streams, early = (f"{share:.0%}" for share in accuracy)
    each = ", ".join(f"stream {number} {share}" for number, share in enumerate(streams, 1))
    start = "Held-out accuracy" if held_out else "Accuracy, with no second prompt to hold out"
    return f"{start}: next token {following}, {each}, early exit {early}."
