"""Every flag of `vllm serve` that we know. One that would change an answer or weaken security is never `accepted`."""

import operator

from launch.vllm import values
from launch.vllm.rules import NoEffect, Rule, accepted, accepted_only, refused, renamed

SHORT_NAMES = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "dcp": "decode_context_parallel_size",
    "ep": "enable_expert_parallel",
    "q": "quantization",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "O": "optimization_level",
}

_CALL_FORMATS = ("hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "internlm", "granite4")
_ALWAYS = "it is always on"
_COMPILED = "programs are always compiled, by XLA"
_PLANNED = "the engine plans its own rounds and pages"
_TEXT_ONLY = "only text is served"
_OWN_KERNELS = "the kernels are SpecStream's own"
_LOG = "the log has a line for each request, and never its text"
_ONE_PROCESS = "one process drives all devices"
_REPLICAS = "use --tensor-parallel-size on one machine, or replicas on Ray Serve (docs/serving.md)"
_TLS = "there is no TLS here. Put a proxy in front"
_LORA = "adapters are not loaded at run time. Merge one with `specstream convert`"
_KV = "KV is kept exactly, in the model's dtype, and what does not fit goes to host memory"
_PLUGINS = "vLLM's plugins do not run here"
_CORS = "a page of --allowed-origins may use every method and header, and no cookies"


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


FLAGS: dict[str, Rule] = {
    # Mapped.
    "max_model_len": Rule(values.max_model_len),
    "tensor_parallel_size": renamed("tensor_parallel"),
    "api_key": renamed("api_key", list, "several"),
    "served_model_name": renamed("served_model_name", list, "several"),
    "enable_prefix_caching": renamed("prefix_cache", bool, "nothing"),
    "quantization": Rule(values.quantization),
    "attention_backend": Rule(values.attention_backend),
    "speculative_config": Rule(values.speculative_config),
    "speculative_model": Rule(values.speculative_model),
    "num_speculative_tokens": renamed("widths", values.widths),
    "hf_overrides": Rule(values.hf_overrides),
    "generation_config": Rule(values.generation_config),
    "override_generation_config": Rule(values.override_generation_config),
    "kv_cache_memory_bytes": renamed("device_kv_bytes", values.count),
    "kv_offloading_size": renamed("host_kv_bytes", "{}GiB".format),
    "disable_uvicorn_access_log": renamed("log_requests", operator.not_, "nothing"),
    "disable_access_log_for_endpoints": renamed("unlogged_routes"),
    "disable_log_stats": Rule(lambda off: {"log_interval": 0} if off else NoEffect("it is the default"), "nothing"),
    # Accepted.
    "trust_remote_code": accepted("a model's own code is never run", "nothing"),
    "tool_call_parser": accepted_only(_CALL_FORMATS, "the chat template decides how calls are read"),
    "reasoning_parser": accepted_only(("qwen3", "deepseek_r1"), "thoughts in <think> tags are always split off"),
    **_each("enable_auto_tool_choice enable_reasoning enable_prompt_tokens_details", accepted(_ALWAYS, "nothing")),
    **_each("enable_chunked_prefill async_scheduling", accepted(_PLANNED, "nothing")),
    **_each("max_num_batched_tokens block_size long_prefill_token_threshold", accepted(_PLANNED)),
    **_each("max_num_partial_prefills num_scheduler_steps mamba_cache_mode mamba_block_size", accepted(_PLANNED)),
    **_each("swap_space kv_offloading_backend", accepted("--host_kv_bytes sets the room for KV in host memory")),
    "enforce_eager": accepted(_COMPILED, "nothing"),
    **_each("compilation_config optimization_level performance_mode", accepted(_COMPILED)),
    **_each("max_cudagraph_capture_size max_seq_len_to_capture", accepted(_COMPILED)),
    "cudagraph_capture_sizes": accepted(_COMPILED, "several"),
    **_each("disable_custom_all_reduce disable_cascade_attn", accepted(_OWN_KERNELS, "nothing")),
    **_each("moe_backend gdn_prefill_backend guided_decoding_backend", accepted(_OWN_KERNELS)),
    "enable_expert_parallel": accepted("--tensor-parallel-size splits the experts too", "nothing"),
    **_each("distributed_executor_backend api_server_count", accepted(_ONE_PROCESS)),
    **_each("language_model_only skip_mm_profiling", accepted(_TEXT_ONLY, "nothing")),
    **_each("limit_mm_per_prompt mm_encoder_tp_mode mm_processor_kwargs media_io_kwargs", accepted(_TEXT_ONLY)),
    **_each("mm_processor_cache_gb mm_processor_cache_type allowed_local_media_path", accepted(_TEXT_ONLY)),
    **_each("enable_log_requests disable_log_requests", accepted(_LOG, "nothing")),
    **_each("uvicorn_log_level max_log_len", accepted(_LOG)),
    "disable_fastapi_docs": accepted("no such pages are served", "nothing"),
    **_each("safetensors_load_strategy model_loader_extra_config", accepted("the loader has no settings")),
    "load_format": accepted_only(
        ("auto", "safetensors", "fastsafetensors", "gguf"), "the model's files tell the format"
    ),
    "tokenizer_mode": accepted_only(("auto", "hf", "slow"), "the model's files tell the tokenizer"),
    "chat_template_content_format": accepted_only(("auto", "string"), "a template gets each message as one text"),
    **_each("task runner", accepted_only(("auto", "generate"), "models only generate")),
    # Refused, unless the value asks for nothing.
    **_each("kv_cache_dtype mamba_cache_dtype", refused(f"{_KV}. Leave it out", unless=["auto"])),
    "calculate_kv_scales": refused(f"{_KV}. Leave it out", "nothing"),
    "mamba_ssm_cache_dtype": refused("recurrent state is kept in float32. Leave it out", unless=["auto", "float32"]),
    **_each("pipeline_parallel_size data_parallel_size", refused(_REPLICAS, unless=["1"])),
    **_each("decode_context_parallel_size nnodes", refused(_REPLICAS, unless=["1"])),
    "cpu_offload_gb": refused("weights stay on the device. Try --quantization=int4", unless=["0"]),
    **_each("ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs ssl_ciphers", refused(_TLS)),
    "enable_ssl_refresh": refused(_TLS, "nothing"),
    "enable_lora": refused(_LORA, "nothing"),
    **_each("lora_modules max_loras max_lora_rank max_cpu_loras lora_dtype", refused(_LORA)),
    **_each("middleware tool_parser_plugin reasoning_parser_plugin logits_processors", refused(_PLUGINS)),
    **_each("allowed_methods allowed_headers", refused(_CORS, unless=['["*"]'])),
    "allow_credentials": refused(_CORS, "nothing"),
    "seed": refused("each request has a seed of its own. Send `seed` in those that must repeat"),
    "rope_theta": refused('put it in --rope-scaling, as in {"rope_type": "default", "rope_theta": 1000000}'),
    "scheduling_policy": refused("requests are served in order of arrival", unless=["fcfs"]),
    "tokenizer_revision": refused("use --revision, or --tokenizer with a folder"),
    "kv_transfer_config": refused("there are no KV connectors. See --host_kv_bytes and --disk_kv_dir"),
    "download_dir": refused("set the environment variable HF_HUB_CACHE"),
    "hf_token": refused("set the environment variable HF_TOKEN"),
    "config": refused("write its settings as flags, one on each line, and give that file as --flagfile"),
    **_each("uds root_path", refused("the server listens on a TCP port, at the root. Put a proxy in front")),
    "enable_log_outputs": refused(_LOG, "nothing"),
    "enable_sleep_mode": refused("there is no /sleep", "nothing"),
    "enable_force_include_usage": refused("send stream_options.include_usage in each request", "nothing"),
    "return_tokens_as_token_ids": refused("send return_token_ids in each request", "nothing"),
}
