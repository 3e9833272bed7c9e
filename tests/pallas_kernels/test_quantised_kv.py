import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import quantised_kv
from pallas_kernels.reference import decode_page


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_each_counted_token_decodes_to_within_half_a_step(dtype):
    kv = np.random.default_rng(0).standard_normal((64, 16)).astype(dtype)
    kv[:4], kv[:, 0] = 1000, 3  # tokens that must not widen the scales, and a channel with no range
    words, scales = jax.device_get(jax.jit(quantised_kv.encode)(kv, np.arange(64)[:, None] >= 4))
    counted = kv[4:].astype(np.float64)
    assert (abs(decode_page(words, scales)[4:] - counted) <= 0.51 * np.ptp(counted, axis=0) / 15).all()
