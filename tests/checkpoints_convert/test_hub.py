"""The real huggingface_hub client against a hub of our own on localhost."""

import errno
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from checkpoints_convert import CheckpointError, convert, find_folder, open_checkpoint
from checkpoints_convert.checkpoint import read_config
from tests import tiny
from tests.checkpoints_convert.folders import DATA, TINY, assert_same_weights, tensors_of, write_shards
from tests.checkpoints_convert.gguf_files import TINY_FILE, edited

COMMIT = "c0ffee" + "0" * 34
ROUTE = re.compile(r"(?:/api/models)?/org/([^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        route = ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        name, verb, revision, file = route.groups() if route else (None,) * 4
        if self.server.down:
            return self.reply(503)
        if (folder := self.server.models.get(name)) is None:
            return self.reply(404, error="RepoNotFound")
        if revision not in (None, "main", COMMIT):
            return self.reply(404, error="RevisionNotFound")
        if verb == "resolve" and name == "gated":
            return self.reply(401, error="GatedRepo")
        if verb == "resolve":
            if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                self.server.started.append(file)
                return self.reply(206, (folder / file).read_bytes()[: int(wanted[1]) + 1])
            self.server.fetched.add(file)
            return self.reply(200, (folder / file).read_bytes())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        tree = [{"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files.items()]
        info = {"id": f"org/{name}", "sha": COMMIT, "siblings": [{"rfilename": path} for path in files]}
        self.reply(200, json.dumps(tree if verb == "tree" else info).encode())

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.models, server.fetched, server.down = {"model": TINY / "qwen3", "gated": TINY / "qwen3"}, set(), False
        server.started = []  # files of which only the start was asked for
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_only_the_needed_files_are_fetched(hub, tmp_path):
    folder = hub.models["model"] = tiny.variant(tmp_path / "model")
    write_shards(folder, tensors_of("qwen3"))
    weights = {path.name for path in folder.glob("model*")}
    (folder / "onnx").mkdir()
    for name in ("tokenizer.json", "modeling.py", "pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"):
        (folder / name).write_text(name)
    find_folder("org/model", weights=False)
    assert hub.fetched == {"config.json", "tokenizer.json"}
    assert_same_weights(open_checkpoint("org/model"), open_checkpoint(TINY / "qwen3"))
    assert hub.fetched == {"config.json", "tokenizer.json", *weights}


def test_the_weights_that_the_config_names_are_fetched_and_their_source_is_recorded(hub, tmp_path):
    folder = hub.models["model"] = tiny.variant(tmp_path / "model", transformers_weights="v2/all.safetensors")
    (folder / "v2").mkdir()
    (folder / "v2/all.safetensors").hardlink_to(folder / "model.safetensors")
    manifest = json.loads((convert("org/model", tmp_path / "out") / "specstream.json").read_text())
    assert hub.fetched == {"config.json", "v2/all.safetensors"}
    assert manifest["source"] == {"model": {"name": "org/model", "revision": COMMIT}}


def test_a_full_disk_is_not_the_users_mistake(monkeypatch):
    def fill_up(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.snapshot_download", fill_up)
    with pytest.raises(OSError, match="Cannot download org/model: No space left"):
        find_folder("org/model")


def test_a_converted_checkpoint_on_the_hub(hub):
    hub.models["model"] = DATA / "converted_v1"
    assert_same_weights(open_checkpoint("org/model"), open_checkpoint(TINY / "qwen3_moe"))


def test_refusals_come_before_the_weights(hub, tmp_path):
    hub.models["hqq"] = tiny.variant(tmp_path / "hqq", quantization_config={"quant_method": "hqq"})
    with pytest.raises(CheckpointError, match="hqq"):
        open_checkpoint("org/hqq")
    with pytest.raises(CheckpointError, match="yran RoPE"):
        open_checkpoint("org/model", rope_scaling={"rope_type": "yran"})
    assert hub.fetched == {"config.json"}


def test_a_modelopt_release_is_known_by_its_own_file_before_the_weights(hub, tmp_path):
    folder = hub.models["model"] = tiny.variant(tmp_path / "model")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(CheckpointError, match=r"ModelOpt.*NVFP4"):
        open_checkpoint("org/model")
    with pytest.raises(CheckpointError, match="ModelOpt"):
        read_config(find_folder("org/model", weights=False))
    assert hub.fetched == {"config.json", "hf_quant_config.json"}


@pytest.mark.parametrize("outage", ["down", "offline"])
def test_without_the_hub_the_cached_copy_serves(hub, monkeypatch, outage):
    folder = find_folder("org/model")
    hub.down = True
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    assert open_checkpoint("org/model").folder == folder
    with pytest.raises(CheckpointError, match=r"org/other .* cannot be downloaded"):
        find_folder("org/other")


def test_a_cached_config_without_weights_is_not_enough(monkeypatch):
    find_folder("org/model", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="is not fully cached"):
        find_folder("org/model")


@pytest.fixture
def ggufs(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("checkpoints_convert.gguf.download._FIRST_REQUEST", 4096)
    folder = hub.models["tiny"] = hub.models["tiny-GGUF"] = hub.models["gated"] = tmp_path / "tiny"
    edited(folder / "tiny-Q4_K_M.gguf")
    edited(folder / "Q8_0/tiny-Q8_0.gguf", split_max_tensors=20)
    edited(folder / "tiny-IQ1_S.gguf", {"general.architecture": "gemma3"})
    return folder


@pytest.mark.parametrize(
    ("tag", "files"),
    [("q4_k_m", {"tiny-Q4_K_M.gguf"}), ("Q8_0", {f"Q8_0/tiny-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)})],
)
def test_one_gguf_model_is_fetched_and_its_config_needs_only_the_header(hub, ggufs, monkeypatch, tag, files):
    config = open_checkpoint(TINY_FILE).config
    header = find_folder(f"org/tiny:{tag}", weights=False)
    assert (read_config(header), hub.fetched) == (config, set())
    assert header.stat().st_size == 16384
    requests = len(hub.started)
    checkpoint = open_checkpoint(f"org/tiny:{tag}")
    assert (checkpoint.config, hub.fetched, len(hub.started)) == (config, files, requests)
    assert checkpoint.read_layer(1)["up"].shape == (512, 256)

    hub.down = True
    assert find_folder(f"org/tiny:{tag}") == checkpoint.folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_folder(f"org/tiny:{tag}", weights=False) == checkpoint.folder
    with pytest.raises(CheckpointError, match="cannot be downloaded"):
        find_folder("org/tiny:IQ1_S")


def test_gguf_choices_and_refusals_come_before_the_weights(hub, ggufs):
    choices = "Choose one of IQ1_S, Q4_K_M, Q8_0, as in org/tiny"
    for model, message in {
        "org/tiny": choices,
        "org/tiny:Q6_K": f"no GGUF model named Q6_K. {choices}",
        "org/tiny:IQ1_S": "the gemma3 architecture",
        "org/gated:Q4_K_M": "is gated",
    }.items():
        with pytest.raises(CheckpointError, match=re.escape(message)):
            find_folder(model)
    (ggufs / "config.json").write_bytes((TINY / "qwen3/config.json").read_bytes())
    with pytest.raises(CheckpointError, match=choices):
        find_folder("org/tiny-GGUF", weights=False)
    assert hub.fetched == {"config.json"}


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [
        ("org/absent", None, "neither a folder nor a model"),
        ("org/gated", None, "org/gated is gated"),
        ("org/model", "v9", "no revision v9"),
        ("", None, "does not name a model"),
        ("https://huggingface.co/org/model/tree/main", None, "the model's name, org/model."),
        ("https://huggingface.co/org/model/resolve/main/a.gguf?download=true", None, "name, org/model:a.gguf."),
        ("org/absent:Q4_K_M", None, "neither a folder nor a model"),
        ("org/model:Q4_K_M", None, "org/model has no GGUF files"),
        ("org/model:Q4_K_M", "v9", "no revision v9"),
        (str(TINY / "qwen3_mo"), None, f"Did you mean {TINY / 'qwen3_moe'}?"),
        (TINY / "qwen3/config.json", None, "is a file"),
        (TINY, None, "has no config.json. Did you mean"),
    ],
)
def test_a_model_that_cannot_be_found(model, revision, message):
    with pytest.raises(CheckpointError, match=re.escape(message)):
        open_checkpoint(model, revision)
