"""The sizes of real models, for compiling without their files."""

import dataclasses
import functools

import jax

from checkpoints_convert import Experts, ModelConfig, Rope, Schemes, quantised_config
from scripts.gpu_parts import configs
from specstream_jax.core.options import Options
from specstream_jax.executor.halves import Specs
from specstream_jax.models import layer_specs, shared_specs
from tests.gpu.schedule import device_bytes
from tests.specstream_jax.models.random_models import AWQ, Q4_K, Q6_K, every

QWEN3_32B = ModelConfig(
    family="qwen3",
    vocab_size=151936,
    hidden_size=5120,
    intermediate_size=25600,
    layers=64,
    query_heads=64,
    kv_heads=8,
    head_dim=128,
    norm_eps=1e-6,
    rope=Rope(1e6),
    context_length=40960,
    dtype="bfloat16",
    qk_norm=True,
)
QWEN3_8B = dataclasses.replace(QWEN3_32B, hidden_size=4096, intermediate_size=12288, layers=36, query_heads=32)
QWEN3_0_6B = dataclasses.replace(
    QWEN3_32B, hidden_size=1024, intermediate_size=3072, layers=28, query_heads=16, tied_embeddings=True
)
QWEN3_30B_A3B = dataclasses.replace(
    QWEN3_32B,
    hidden_size=2048,
    intermediate_size=768,
    layers=48,
    query_heads=32,
    kv_heads=4,
    experts=Experts(128, 8, True),
)
INTERNLM_20B = ModelConfig(
    family="internlm2",
    vocab_size=92544,
    hidden_size=6144,
    intermediate_size=16384,
    layers=48,
    query_heads=48,
    kv_heads=8,
    head_dim=128,
    norm_eps=1e-5,
    rope=Rope(5e7, "dynamic", 2.5, 32768),
    context_length=32768,
    dtype="float16",
)
INTERNLM_1_8B = dataclasses.replace(
    INTERNLM_20B,
    hidden_size=2048,
    intermediate_size=8192,
    layers=24,
    query_heads=16,
    rope=Rope(1e6, "dynamic", 2.0, 32768),
    dtype="bfloat16",
)


def quantised(config, *layers, **shared):
    """Each of `layers` gives a layer's schemes. They repeat to the model's depth."""
    schemes = Schemes.of(shared, [layers[index % len(layers)] for index in range(config.layers)])
    return dataclasses.replace(config, schemes=schemes)


QWEN3_32B_AWQ = quantised(QWEN3_32B, every(AWQ))
# llama.cpp gives more bits to `v` and `down` in about half of the layers.
_MORE_BITS = every(Q4_K, v=Q6_K, down=Q6_K)
QWEN3_8B_Q4_K_M = quantised(QWEN3_8B, _MORE_BITS, every(Q4_K), every(Q4_K), _MORE_BITS, embedding=Q4_K, head=Q6_K)
QWEN3_6_27B_INT4 = quantised_config(configs.with_random_weights(configs.QWEN3_6_27B).config, "int4")
MODELS = {
    "Qwen3-8B": QWEN3_8B,
    "Qwen3-32B": QWEN3_32B,
    "Qwen3-0.6B": QWEN3_0_6B,
    "InternLM2.5-20B": INTERNLM_20B,
    "InternLM2.5-1.8B": INTERNLM_1_8B,
    # The other head sizes, and the odd groups and that of one.
    "heads-of-64": dataclasses.replace(QWEN3_0_6B, head_dim=64, query_heads=56),
    "heads-of-256": dataclasses.replace(QWEN3_0_6B, head_dim=256, query_heads=8),
}


@functools.cache
def shape_on(card, count, config=QWEN3_32B, host_embedding=False, **options):
    options = Options(model="absent", tensor_parallel=count, host_embedding=host_embedding, **options)
    return card.plan(options, config).target


def weights_and_pool(shape):
    """Without any convolution's weights, which are a few vectors."""
    weights = jax.tree.leaves_with_path((layer_specs(shape.model), shared_specs(shape.model)))
    matrices = [spec for path, spec in weights if spec.ndim > 1 and "conv" not in jax.tree_util.keystr(path)]
    return [*matrices, shape.layout.spec(shape.pool_pages)]


def hidden_buffer(shape):
    return shape.model.devices.spec((shape.max_tokens, shape.model.config.hidden_size), "float32")


def between_programs(target):
    """The bytes of the softmax state, and of the hidden states of this round and the last."""
    attention = Specs(target.exact_pass(target.max_tokens, streamed=True), streams=False).attention
    return sum(map(device_bytes, [*jax.tree.leaves(attention), *[hidden_buffer(target)] * 2]))
