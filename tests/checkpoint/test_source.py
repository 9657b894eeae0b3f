"""Hub ids and folders, with the real hub client against a small hub on this machine."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub
import pytest
from huggingface_hub import constants

import qwen3_jax as qj
from qwen3_jax.checkpoint.folder import open_checkpoint
from qwen3_jax.checkpoint.locate.source import find
from tests.checkpoint import support
from tests.checkpoint.gguf.cases import STORED as GGUF
from tests.generation.speculation import reference as dflash
from tests.weights.lora.cases import with_noise

COMMIT = "a" * 40
DENSE_GGUF = GGUF / "qwen3-Q4_K_M.gguf"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlparse(self.path).path).removeprefix("/api/models").strip("/").split("/", 4)
        _, name, verb, revision, path = (*parts, "", "", "", "")[:5]
        files = self.server.repositories.get(name)
        if name == "down":
            self.answer(503)
        elif files is None:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif revision not in ("", "main", COMMIT):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digest(data)} for path, data in files.items()
            ]
            self.answer(200, body=json.dumps(tree).encode())
        elif verb != "resolve":
            self.answer(200, body=json.dumps({"id": f"someone/{name}", "sha": COMMIT}).encode())
        elif name == "gated":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.server.asked_for.add(path)
            self.answer(200, {"X-Repo-Commit": COMMIT, "ETag": digest(files[path])}, files[path])

    do_HEAD = do_GET

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def point_at(monkeypatch, port):
    monkeypatch.setattr(constants, "ENDPOINT", url := f"http://127.0.0.1:{port}")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    files = support.contents(support.UNTIED)
    server.asked_for = set()
    server.repositories = {
        "model": files | {"onnx/model.safetensors": b"1", "consolidated.safetensors": b"2", "code.py": b"3"},
        "gated": files,
        "gguf": {f"{name}.gguf": DENSE_GGUF.read_bytes() for name in ("tiny-Q4_K_M", "a/tiny-Q6_K", "b/tiny-Q6_K")}
        | {"mmproj-Q4_K_M.gguf": b"GGUF", "tiny-F16.gguf": DENSE_GGUF.read_bytes().replace(b"qwen3", b"gpt-9")},
        "pickled": {"config.json": files["config.json"], "pytorch_model.bin": b"4"},
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    point_at(monkeypatch, server.server_port)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_small_files_come_first_then_only_the_weights_and_then_the_cache_is_enough(
    hub, untied_model, closed_port, monkeypatch
):
    assert find("someone/model").folder.name == COMMIT
    assert hub.asked_for == {"config.json", "generation_config.json", "model.safetensors.index.json"}
    assert support.same_weights(qj.load_model("someone/model", "float32", revision=COMMIT), untied_model)
    assert hub.asked_for == set(support.contents(support.UNTIED))
    point_at(monkeypatch, closed_port)
    assert support.same_weights(qj.load_model("someone/model", "float32"), untied_model)


def test_an_orbax_folder_on_the_hub(hub, converted, tied_model):
    hub.repositories["orbax"] = support.contents(converted)
    assert support.same_weights(qj.load_model("someone/orbax", "float32"), tied_model)


def test_an_adapter_on_the_hub_names_its_base(hub, untied_model, closed_port, monkeypatch, tmp_path):
    lora = with_noise(qj.init_lora(untied_model))
    hub.repositories["adapter"] = support.contents(qj.save_lora(lora, tmp_path / "lora", base="someone/model"))
    hub.repositories["adapter"]["config.json"] = hub.repositories["model"]["config.json"]  # As some trainers add it.
    merged = qj.merge_lora(untied_model, lora)
    assert support.same_weights(qj.load_model("someone/adapter", "float32"), merged)
    point_at(monkeypatch, closed_port)
    assert support.same_weights(qj.load_model("someone/model", "float32", adapter="someone/adapter"), merged)
    assert support.same_weights(qj.load_model("someone/adapter", "float32"), merged)


def test_a_dflash_draft_on_the_hub(hub):
    folder, target = dflash.STORED / "plain", qj.load_model(dflash.TARGET, "float32")
    hub.repositories["draft"] = support.contents(folder)
    assert support.same_weights(qj.load_draft("someone/draft", target), qj.load_draft(folder, target))


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("modle", None, "the hub knows no model someone/modle"),
        ("gated", None, "someone/gated is gated"),
        ("model", "v2", "has no revision 'v2'"),
        ("model", 2, "revision must be"),
        ("down", None, "answered HTTP 503"),
        ("gguf", None, "holds GGUF files.*tiny-Q4_K_M.gguf"),
        ("gguf:Q8_0", None, "no GGUF model whose name ends in Q8_0.*tiny-Q4_K_M"),
        ("gguf:Q6_K", None, "several GGUF models.*a/tiny-Q6_K, b/tiny-Q6_K"),
        ("modle:Q8_0", None, "the hub knows no model someone/modle"),
        ("pickled", None, "pickled"),
        ("a--b", None, "neither a folder nor a valid hub id"),
    ],
)
def test_failures_are_told_apart(name, revision, message, hub):
    with pytest.raises(qj.Qwen3Error, match=message):
        qj.load_model(f"someone/{name}", revision=revision)
    assert hub.asked_for <= {"config.json"}


def test_unreachable_and_offline(closed_port, monkeypatch):
    point_at(monkeypatch, closed_port)
    with pytest.raises(qj.Qwen3Error, match="the hub cannot be reached"):
        find("someone/model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(qj.Qwen3Error, match="HF_HUB_OFFLINE is set"):
        find("someone/model")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/name/tiny-Q8_0.gguf", r"no file .*tiny-Q8_0\.gguf\. .*'owner/name:Q4_K_M'"),
        ("./models/qwn3", r"no folder .*models/qwn3\. Did you mean models/qwen3\?$"),
        ("models/qwn3", r"no folder .* Did you mean models/qwen3\? As a hub id: the hub knows no model"),
        ("a/b/c", "no folder .*a/b/c"),
        ("qwen3-0.6b", "use the hub id 'Qwen/Qwen3-0.6B'"),
        ("models/qwen3/config.json", "is a file. Name the folder"),
        ("models", r"has no config\.json\. Did you mean .*qwen3"),
        ("", "must be a folder or a hub id"),
        (None, "must be a folder or a hub id"),
    ],
)
@pytest.mark.parametrize("open_it", [find, qj.load])
def test_a_mistyped_folder(open_it, source, message, tmp_path, monkeypatch):
    support.copy(support.TIED, tmp_path / "models/qwen3")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qj.Qwen3Error, match=message):
        open_it(source)


def test_a_tag_downloads_one_gguf_file_once_its_header_has_been_accepted(hub, tmp_path, monkeypatch):
    def downloaded():
        return [path.name for path in (tmp_path / "cache").glob("*/snapshots/*/*")]

    with pytest.raises(qj.Qwen3Error, match=r"someone/gguf:F16: general\.architecture is 'gpt-9'"):
        qj.load_model("someone/gguf:F16")
    assert open_checkpoint("someone/gguf:q4_k_m", None).quantized == "int4" and not downloaded()
    assert support.same_weights(qj.load_model("someone/gguf:Q4_K_M"), expected := qj.load_model(DENSE_GGUF))
    assert downloaded() == ["tiny-Q4_K_M.gguf"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert support.same_weights(qj.load_model("someone/gguf:Q4_K_M"), expected)
