"""Predict what fits on a GPU, and how fast it runs. It reads configs alone, and needs no GPU."""

import json

from absl import flags

from launch import flag_sets
from specstream_jax.core.options import Options
from specstream_jax.planning.hardware import DISK_BANDWIDTH, GPUS, LINKS, choose_gpu


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options)  # all of them, so that a deployment's flagfile serves here too
    flag_sets.define(values, "gpu", None, f"One of {', '.join(GPUS)}. For another card, give all four figures.")
    flag_sets.define(values, "gpu_memory", None, "Replaces the card's memory, such as 24GiB.")
    flag_sets.define(values, "gpu_bandwidth", None, "Replaces the card's memory bandwidth, in GB/s.", float)
    flag_sets.define(values, "gpu_tflops", None, "Replaces the card's dense bfloat16 TFLOP/s.", float)
    flag_sets.define(
        values, "link", None, f"From the host to each GPU: {', '.join(LINKS)}, or GB/s. By default the card's."
    )
    flag_sets.define(values, "disk_bandwidth", DISK_BANDWIDTH, "At which the disk tier reads, in GB/s.", float)
    flag_sets.define(values, "request_tokens", None, "Length of each request. By default 32768, or what fits.", int)
    flag_sets.define(
        values,
        "accept_length",
        None,
        "Tokens a round. By default 3 with a draft or an MTP head, 2 with streams, up to 20 self-drafted.",
        float,
    )
    flag_sets.define(values, "json", False, "Print the figures as JSON in place of text.", bool)


def run(values: flags.FlagValues) -> None:
    options = flag_sets.options(values)
    gpu = choose_gpu(values.gpu, values.gpu_memory, values.gpu_bandwidth, values.gpu_tflops, values.link)

    from specstream_jax.planning.figures import figures
    from specstream_jax.planning.planner import predict
    from specstream_jax.planning.report import describe

    predicted = figures(predict(options, gpu, values.request_tokens, values.accept_length, values.disk_bandwidth))
    print(json.dumps(predicted, indent=1) if values.json else describe(predicted))
