"""The checks that tell a user whether a machine is right. Those that need JAX run in child processes."""

from collections.abc import Iterator

from specstream_jax.diagnostics.findings import Finding, any_failed
from specstream_jax.diagnostics.isolation import run_isolated
from specstream_jax.diagnostics.versions import check_versions

_SECONDS = 45  # for each check; several times what it should need


def examine(attention_backend: str, host_kv_bytes: int | None) -> Iterator[Finding]:
    def run(name: str, check: str, **arguments: object) -> list[Finding]:
        return run_isolated(name, f"{__package__}.{check}", arguments, _SECONDS)

    yield from check_versions()
    machine = run("machine", "machine:check_machine", attention_backend=attention_backend, host_kv_bytes=host_kv_bytes)
    yield from machine
    if any_failed(machine[:1]):  # the rest would repeat the error, or measure the wrong device
        yield Finding("kernel, link and MPS", "skipped", "JAX did not start as it should")
        return
    yield from run("kernel", "kernels:check_kernel", attention_backend=attention_backend)
    yield from run("link", "link:check_link")
    yield from run("MPS", "sharing:check_mps")
