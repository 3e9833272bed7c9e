"""BUILD, the pinned requirements and the wheel all agree with the tree. Needs neither Bazel nor a network."""

import ast
import functools
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PACKAGES = ("checkpoints_convert", "launch", "offload", "pallas_kernels", "specstream_jax")
FOLDERS = {"docs", "examples"} | {path.parent.name for path in ROOT.glob("[!.]*/*.py")}

DISTRIBUTIONS = {"absl": "absl_py", "nvidia": "nvidia_cuda_nvcc_cu12", "orbax": "orbax_checkpoint", "zmq": "pyzmq"}
# Imported directly, in whichever version the declared requirement brings.
BROUGHT_BY = {
    "jaxlib": "jax",
    "jupyter_client": "nbclient",
    "nbformat": "nbclient",
    "packaging": "pytest",
    "starlette": "fastapi",
    "triton": "jax_triton",
}
NOT_IN_BAZEL = {"ray", "torch"}
# scripts/record_quantised.py runs in an environment of its own, which its docstring describes.
FOR_RECORDING = {"auto_round_extension", "awq", "compressed_tensors"}


def files(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    names = {path.relative_to(ROOT).as_posix() for path in paths if "__pycache__" not in path.parts}
    return {name for name in names if "/." not in name}


def bazel_name(distribution):
    return canonicalize_name(distribution).replace("-", "_")


@functools.cache
def modules_in(source):
    modules, nodes = set(), [ast.parse((ROOT / source).read_bytes())]
    for node in nodes:
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
        elif not isinstance(node, ast.expr):  # expressions are most of the nodes, and hold no imports
            nodes.extend(ast.iter_child_nodes(node))
    return {module.partition(".")[0] for module in modules}


def imported(sources):
    """Packages and distributions that these files import, inside functions too."""
    modules = set().union(*map(modules_in, sources))
    if "scripts/record_quantised.py" in sources:
        modules -= FOR_RECORDING
    own = {source.partition("/")[0] for source in sources}
    return {bazel_name(DISTRIBUTIONS.get(module, module)) for module in modules - sys.stdlib_module_names - own}


def requirements(*extras):
    found = []
    for requirement in map(Requirement, PROJECT["dependencies"] + [line for name in extras for line in EXTRAS[name]]):
        found += requirements(*requirement.extras) if requirement.name == PROJECT["name"] else [requirement]
    return found


def listed(name):
    return [Requirement(line) for line in (ROOT / name).read_text().splitlines() if line and line[0] != "#"]


def labels(names):
    return {f":{name}" if name in PACKAGES else f"@pypi//{name}" for name in names - NOT_IN_BAZEL}


@pytest.fixture(scope="module")
def targets():
    """BUILD's targets by name. Its Starlark is also Python, so it runs against rules that only take notes."""
    found = {}

    def rule(kind):
        return lambda name, **attributes: found.update({name: {"kind": kind, "data": [], **attributes}})

    def glob(include, exclude=()):
        paths = set()
        for pattern in include:
            matches = [path.relative_to(ROOT) for path in ROOT.glob(pattern) if path.is_file()]
            assert matches, f"Bazel refuses the pattern {pattern}, which matches nothing"
            paths.update(matches)
        return sorted(path.as_posix() for path in paths if not any(map(path.match, exclude)))

    rules = {kind: rule(kind) for kind in ("py_binary", "py_library", "py_test")}
    exec((ROOT / "BUILD").read_text(), rules | {"glob": glob, "load": lambda *_: None, "package": lambda **_: None})
    return found


def test_every_file_is_in_its_library(targets):
    homes = {name: files(name) for name in PACKAGES} | {"development": files(*FOLDERS.difference(PACKAGES))}
    for name, expected in homes.items():
        sources = {path for path in expected if path.endswith(".py")}
        assert {path for path in targets[name]["srcs"] if "/." not in path} == sources, name
        assert expected - sources - set(targets[name]["data"]) == set(), name


def test_every_file_that_build_names_exists(targets):
    named = {path for target in targets.values() for path in target["srcs"] + target["data"]}
    assert [path for path in named if not (ROOT / path).is_file()] == []


def test_every_test_file_has_a_target(targets):
    tests = [target for target in targets.values() if target["kind"] == "py_test"]
    expected = {path for path in files("tests") if Path(path).match("test_*.py")}
    assert {path for test in tests for path in test["args"]} == expected


@pytest.mark.parametrize("name", [*PACKAGES, "development"])
def test_deps_are_the_imports(targets, name):
    assert set(targets[name]["deps"]) == labels(imported(targets[name]["srcs"]))


@pytest.mark.parametrize("name", [*PACKAGES, "development"])
def test_imports_are_declared(targets, name):
    if name in PACKAGES:
        declared = requirements(*(extra for extra in EXTRAS if extra != "dev"))
    else:
        declared = requirements(*EXTRAS) + listed("requirements.in")
    needed = {BROUGHT_BY.get(each, each) for each in imported(targets[name]["srcs"])}
    assert needed - set(PACKAGES) - {bazel_name(requirement.name) for requirement in declared} == set()


def test_pins_satisfy_the_project(targets):
    pins = {bazel_name(pin.name): str(pin.specifier).removeprefix("==") for pin in listed("requirements_lock.txt")}
    advice = "Pin the requirements again, as docs/contributing.md says"
    for requirement in requirements("dev") + listed("requirements.in"):
        version = pins.get(bazel_name(requirement.name))
        assert version and version in requirement.specifier, f"{advice}: {requirement}"
    used = {label for target in targets.values() for label in target["deps"] if label.startswith("@")}
    assert used - labels(set(pins)) == set(), advice
    assert pins["jax_cuda12_plugin"] == pins["jaxlib"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, because setuptools writes into the tree and packs what earlier builds left there."""
    copy = tmp_path_factory.mktemp("wheel")
    for name in files(*FOLDERS) | {"LICENSE", "README.md", "pyproject.toml"}:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, copy / name)
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", code], cwd=copy, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (path,) = copy.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_wheel_has_the_packages_and_nothing_else(wheel):
    expected = files(*PACKAGES) | {f"{package}/py.typed" for package in PACKAGES}
    assert {name for name in wheel if ".dist-info/" not in name} == expected


def test_wheel_has_the_licence_and_the_command(wheel):
    about = {name.partition(".dist-info/")[2]: content.decode() for name, content in wheel.items() if "-info/" in name}
    assert "Apache License" in about["licenses/LICENSE"]
    assert "License-Expression: Apache-2.0" in about["METADATA"]
    assert "specstream = launch.main:main" in about["entry_points.txt"]
