import sys

import pytest

from specstream_jax.core.cuda_notices import has_cuda_plugin


@pytest.fixture(autouse=True, scope="session")
def cuda_plugin():
    if has_cuda_plugin():
        return
    if sys.platform != "linux":
        pytest.skip("JAX's CUDA plugin, which compiles for absent GPUs, exists only for Linux")
    pytest.fail("These tests need jax-cuda12-plugin of jaxlib's own version. `make test` installs it.", pytrace=False)
