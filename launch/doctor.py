"""Check that this machine is right: versions, GPUs, pinned memory, tuned settings, the kernel, the link and MPS."""

from absl import flags

from launch import flag_sets
from specstream_jax.core.options import Options
from specstream_jax.diagnostics.doctor import examine
from specstream_jax.diagnostics.findings import any_failed, tally


def define_flags(values: flags.FlagValues) -> None:
    flag_sets.define_fields(values, Options, only=["attention_backend", "host_kv_bytes"])


def run(values: flags.FlagValues) -> int:
    options, findings = Options(model="none", **flag_sets.given(values, Options)), []
    for finding in examine(options.attention_backend, options.host_kv_bytes):
        print(finding, flush=True)
        findings.append(finding)
    print(f"\n{tally(findings)}.")
    return int(any_failed(findings))
