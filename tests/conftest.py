import atexit
import os
import random
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from tests import tiny

# Before JAX starts: the suite runs on four CPU devices, wherever it is.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
# Tiny models spend their time in the compiler. Tests of real models start a process without these flags.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# A new compilation cache for each run, which its workers and their child processes share.
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="specstream-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST_FILES = (
    "real_model",
    "exactness",
    "families",
    "streams",
    "combinations",
    "storage",
    "processes",
    "bench_engine",
    "fold",
    "programs",
)


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers end together."""
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(autouse=True)
def repeatable_seeds(request, monkeypatch):
    """A request without a seed gets a new one, but the same in every run of its test."""
    monkeypatch.setattr("secrets.randbits", random.Random(request.node.name).getrandbits)


@pytest.fixture(scope="session")
def test_data():
    """The folder of third-party configs, tokenizers and workloads, which are not in this repository."""
    folder = os.environ.get("SPECSTREAM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPECSTREAM_TEST_DATA does not name the folder of third-party test data")
    return Path(folder)


@pytest.fixture(scope="session")
def talking_model(tmp_path_factory):
    """The tiny Qwen3, with a tokenizer of bytes and a chat template."""
    return tiny.add_byte_tokenizer(tiny.variant(tmp_path_factory.mktemp("talking")))


@pytest.fixture(scope="session")
def near_draft(tmp_path_factory):
    """The tiny Qwen3 with noise on its weights: it agrees with the original often, but not always."""
    rng = np.random.default_rng(0)
    return tiny.variant(
        tmp_path_factory.mktemp("near"), change=lambda _, tensor: tensor * rng.normal(1, 0.06, tensor.shape)
    )
