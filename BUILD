# tests/test_packaging.py compares this file with the tree and its imports.
# torch and ray are left out: they are large, and only optional features import them.

load("@rules_python//python:py_binary.bzl", "py_binary")
load("@rules_python//python:py_library.bzl", "py_library")
load("@rules_python//python:py_test.bzl", "py_test")

package(default_visibility = ["//visibility:public"])

py_library(
    name = "pallas_kernels",
    srcs = glob(["pallas_kernels/**/*.py"]),
    data = ["pallas_kernels/py.typed"],
    deps = [
        "@pypi//chex",
        "@pypi//jax",
        "@pypi//jax_triton",
        "@pypi//jaxtyping",
        "@pypi//ml_dtypes",
        "@pypi//numpy",
        "@pypi//triton",
    ],
)

py_library(
    name = "offload",
    srcs = glob(["offload/**/*.py"]),
    data = ["offload/py.typed"],
    deps = [
        ":pallas_kernels",
        "@pypi//jax",
        "@pypi//jaxtyping",
        "@pypi//ml_dtypes",
        "@pypi//numpy",
        "@pypi//xxhash",
    ],
)

py_library(
    name = "checkpoints_convert",
    srcs = glob(["checkpoints_convert/**/*.py"]),
    data = ["checkpoints_convert/py.typed"],
    deps = [
        "@pypi//gguf",
        "@pypi//huggingface_hub",
        "@pypi//jaxtyping",
        "@pypi//ml_dtypes",
        "@pypi//numpy",
        "@pypi//orbax_checkpoint",
        "@pypi//safetensors",
    ],
)

py_library(
    name = "specstream_jax",
    srcs = glob(["specstream_jax/**/*.py"]),
    data = ["specstream_jax/py.typed"],
    deps = [
        ":checkpoints_convert",
        ":offload",
        ":pallas_kernels",
        "@pypi//fastapi",
        "@pypi//flax",
        "@pypi//huggingface_hub",
        "@pypi//humanize",
        "@pypi//jax",
        "@pypi//jaxtyping",
        "@pypi//jinja2",
        "@pypi//llguidance",
        "@pypi//matplotlib",
        "@pypi//msgspec",
        "@pypi//numpy",
        "@pypi//optax",
        "@pypi//prometheus_client",
        "@pypi//psutil",
        "@pypi//pyarrow",
        "@pypi//pyzmq",
        "@pypi//sentencepiece",
        "@pypi//starlette",
        "@pypi//tokenizers",
        "@pypi//tqdm",
        "@pypi//uvicorn",
        "@pypi//xxhash",
    ],
)

py_library(
    name = "launch",
    srcs = glob(["launch/**/*.py"]),
    data = ["launch/py.typed"] + glob(["launch/*.flags"]),
    deps = [
        ":checkpoints_convert",
        ":offload",
        ":specstream_jax",
        "@pypi//absl_py",
        "@pypi//jax",
        "@pypi//prompt_toolkit",
        "@pypi//tqdm",
    ],
)

py_binary(
    name = "specstream",
    srcs = ["launch/__main__.py"],
    legacy_create_init = 0,
    main = "launch/__main__.py",
    deps = [":launch"],
)

# One library, because the tests and the scripts import each other.
py_library(
    name = "development",
    testonly = True,
    srcs = glob([
        "examples/**/*.py",
        "scripts/**/*.py",
        "tests/**/*.py",
    ]),
    data = glob(
        [
            "docs/**/*",
            "examples/**/*",
            "scripts/**/*",
            "tests/**/*",
        ],
        exclude = [
            "**/*.py",
            "**/__pycache__/*",
        ],
    ) + [
        "BUILD",
        "LICENSE",
        "Makefile",
        "README.md",
        "pyproject.toml",
        "requirements.in",
        "requirements_lock.txt",
        "setup.cfg",
    ],
    deps = [
        ":checkpoints_convert",
        ":launch",
        ":offload",
        ":pallas_kernels",
        ":specstream_jax",
        "@pypi//absl_py",
        "@pypi//anthropic",
        "@pypi//flax",
        "@pypi//gguf",
        "@pypi//huggingface_hub",
        "@pypi//hypothesis",
        "@pypi//jax",
        "@pypi//jaxlib",
        "@pypi//jsonschema",
        "@pypi//jupyter_client",
        "@pypi//matplotlib",
        "@pypi//ml_dtypes",
        "@pypi//msgspec",
        "@pypi//nbclient",
        "@pypi//nbformat",
        "@pypi//numpy",
        "@pypi//nvidia_cuda_nvcc_cu12",
        "@pypi//openai",
        "@pypi//packaging",
        "@pypi//prometheus_client",
        "@pypi//prompt_toolkit",
        "@pypi//psutil",
        "@pypi//pyarrow",
        "@pypi//pydantic",
        "@pypi//pytest",
        "@pypi//pyzmq",
        "@pypi//safetensors",
        "@pypi//sentencepiece",
        "@pypi//starlette",
        "@pypi//tokenizers",
        "@pypi//transformers",
        "@pypi//uvicorn",
        "@pypi//xxhash",
    ],
)

[
    py_test(
        name = path.removesuffix(".py"),
        size = "large",
        srcs = ["tests/run_pytest.py"],
        args = [path],
        # Generated __init__.py files would make folders such as tests/launch into packages, unlike in a checkout.
        legacy_create_init = 0,
        main = "tests/run_pytest.py",
        deps = [
            ":development",
            "@pypi//jax_cuda12_plugin",
            "@pypi//setuptools",
        ],
    )
    for path in glob(["tests/**/test_*.py"])
]
