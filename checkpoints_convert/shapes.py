"""The names and shapes of a model's weights, the same for every family. Matrices are [out, in]."""

from checkpoints_convert.config import ModelConfig, Streams

Shape = tuple[int, ...]

# Those of a layer that may be quantised. The others are small, and a rounding error in them would reach far.
MATRICES = ("q", "q_gate", "k", "v", "z", "o", "gate", "up", "down", "shared_gate", "shared_up", "shared_down")
TABLES = ("embedding", "head")  # those outside the layers that may be


def shared_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The weights outside the layers."""
    table = (config.vocab_size, config.hidden_size)
    shapes: dict[str, Shape] = {"embedding": table, "final_norm": (config.hidden_size,)}
    if not config.tied_embeddings:
        shapes["head"] = table
    return shapes


def layer_shapes(config: ModelConfig, index: int = 0) -> dict[str, Shape]:
    is_recurrent = config.layer_kinds[index] == "delta_net"
    return {
        "attention_norm": (config.hidden_size,),
        **(_delta_net_shapes(config) if is_recurrent else _attention_shapes(config)),
        "mlp_norm": (config.hidden_size,),
        **_mlp_shapes(config),
        **({} if is_recurrent else _attention_extras(config)),
        **_mixture_extras(config),
    }


def mtp_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The MTP head's weights outside its layer. `fc` reads the normed embedding, then the normed hidden state."""
    hidden = config.hidden_size
    return {"fc": (hidden, 2 * hidden), "embedding_norm": (hidden,), "hidden_norm": (hidden,), "final_norm": (hidden,)}


def whole_mtp_shapes(config: ModelConfig) -> dict[str, Shape]:
    return layer_shapes(config.mtp_config()) | mtp_shapes(config)


def _attention_shapes(config: ModelConfig) -> dict[str, Shape]:
    hidden = config.hidden_size
    queries = config.query_heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    return {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}


def _attention_extras(config: ModelConfig) -> dict[str, Shape]:
    queries = config.query_heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    shapes: dict[str, Shape] = {}
    if config.gated_attention:
        shapes["q_gate"] = (queries, config.hidden_size)
    if config.qkv_bias:
        shapes |= {"q_bias": (queries,), "k_bias": (keys,), "v_bias": (keys,)}
    if config.qk_norm:
        shapes |= {"q_norm": (config.head_dim,), "k_norm": (config.head_dim,)}
    return shapes


def _delta_net_shapes(config: ModelConfig) -> dict[str, Shape]:
    sizes = config.delta_net
    assert sizes is not None
    hidden = config.hidden_size
    keys = sizes.key_heads * sizes.key_dim
    values = sizes.value_heads * sizes.value_dim
    return {
        "q": (keys, hidden),
        "k": (keys, hidden),
        "v": (values, hidden),
        "z": (values, hidden),  # gates the output
        "a": (sizes.value_heads, hidden),  # sets the decay
        "b": (sizes.value_heads, hidden),  # sets beta
        "conv": (sizes.channels, sizes.conv_size),  # The last column weighs the current token.
        "a_log": (sizes.value_heads,),
        "dt_bias": (sizes.value_heads,),
        "delta_norm": (sizes.value_dim,),
        "o": (hidden, values),
    }


def _mlp_shapes(config: ModelConfig) -> dict[str, Shape]:
    hidden = config.hidden_size
    inner = config.intermediate_size
    experts = (config.experts.count,) if config.experts else ()
    return {"gate": (*experts, inner, hidden), "up": (*experts, inner, hidden), "down": (*experts, hidden, inner)}


def _mixture_extras(config: ModelConfig) -> dict[str, Shape]:
    if config.experts is None:
        return {}
    hidden = config.hidden_size
    shapes: dict[str, Shape] = {"router": (config.experts.count, hidden)}
    if shared := config.experts.shared_size:
        shapes |= {
            "shared_gate": (shared, hidden),
            "shared_up": (shared, hidden),
            "shared_down": (hidden, shared),
            "shared_router": (1, hidden),
        }
    return shapes


def projections(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Those that take an adapter, each with the matrices that it fuses. Experts take none."""
    attention = {"qkv": ("q", "k", "v"), "output": ("o",)}
    return attention if config.experts else attention | {"gate_up": ("gate", "up"), "down": ("down",)}


def stream_shapes(config: ModelConfig, streams: Streams) -> dict[str, Shape]:
    """What training learns. An adapter adds `b @ a` to its matrix, and those of all layers are stacked."""
    hidden, matrices = config.hidden_size, layer_shapes(config)
    shapes: dict[str, Shape] = {
        "embeddings": (streams.count, hidden),
        "exit_a": (streams.exit_rank, hidden),
        "exit_b": (hidden, streams.exit_rank),
        "exit_gate": (hidden,),
    }
    for kind, layers, rank in (("stream", streams.layers, streams.rank), ("main", config.layers, streams.main_rank)):
        for projection, names in projections(config).items() if rank else ():
            shapes[f"{kind}_{projection}_a"] = (layers, rank, matrices[names[0]][1])
            shapes[f"{kind}_{projection}_b"] = (layers, sum(matrices[name][0] for name in names), rank)
    return shapes
