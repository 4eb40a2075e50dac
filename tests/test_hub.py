"""Hub names, against a small hub on this machine. Its client reads the settings once, so each load is a process."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import numpy as np
import pytest
from safetensors.numpy import save
from toys import toy_tensors

OLD, NEW, ADAPTER = "a" * 40, "b" * 40, "c" * 40
LOAD = """
import json, sys, melenc
try:
    model = melenc.load(sys.argv[1], revision=sys.argv[2] or None, precision="reference").model
    print(json.dumps([model.max_frames, *model.origin, "ml_dtypes" in sys.modules]))
except melenc.MelencError as error:
    print(json.dumps(str(error)))
"""


def sharded(positions):
    tensors = {f"audio_tower.{name}": value for name, value in toy_tensors(positions=positions).items()}
    homes = {name: f"{1 + ('layers.1' in name)}.safetensors" for name in tensors}
    files = {shard: save({name: tensors[name] for name in homes if homes[name] == shard}) for shard in homes.values()}
    index = {"weight_map": homes | {"language_model.weight": "3.safetensors"}}
    config = {"model_type": "voxtral", "audio_config": {"num_attention_heads": 2, "num_hidden_layers": 2}}
    texts = {"config.json": config, "model.safetensors.index.json": index}
    return files | {"3.safetensors": b"unused"} | {name: json.dumps(value).encode() for name, value in texts.items()}


def single():
    config = {"model_type": "whisper", "encoder_attention_heads": 2, "encoder_layers": 2}
    weights = save({f"model.encoder.{name}": value for name, value in toy_tensors(positions=20).items()})
    return {"config.json": json.dumps(config).encode(), "model.safetensors": weights, "preprocessor_config.json": b"{}"}


def adapter():
    config = {"peft_type": "LORA", "base_model_name_or_path": "us/model", "revision": "v1"}
    parts = {"A": np.ones((2, 24), "f"), "B": np.ones((40, 2), "f")}
    weights = save({f"base_model.model.model.encoder.layers.0.fc1.lora_{side}.weight": x for side, x in parts.items()})
    return {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": weights}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlparse(self.path).path
        _, name, action, revision, *rest = [*path.removeprefix("/api/models").strip("/").split("/"), "", "", ""]
        commit = self.server.refs.get((name, revision or "main"), revision)
        files = self.server.commits.get(commit)
        if "/us/" in path:
            self.server.requests.append(path)
        if files is None:
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if action == "resolve":
            body = files[rest[0]]
            return self.reply(200, body, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()})
        tree = [
            {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()} for n, x in files.items()
        ]
        about = {"id": f"us/{name}", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(tree if action == "tree" else about).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.commits = {OLD: single(), NEW: sharded(30), ADAPTER: adapter()}
    server.refs = {("model", "main"): OLD, ("model", "v1"): OLD, ("adapter", "main"): ADAPTER}
    settings = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    settings |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def load(name, revision="", **more):
        server.requests = []
        command = [sys.executable, "-c", LOAD, name, revision]
        done = subprocess.run(command, env=settings | more, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        server.noise = done.stderr
        return json.loads(done.stdout)

    server.load = load
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_cached_model_takes_one_request_and_a_commit_none(hub):
    first = hub.load("us/model")
    assert first == [40, "us/model", OLD, False]
    assert (hub.load("us/model"), len(hub.requests), hub.noise) == (first, 1, "")
    assert (hub.load("us/model", OLD), hub.requests) == (first, [])


def test_revisions_and_only_the_needed_shards(hub):
    assert hub.load("us/model")[0] == 40
    hub.refs["model", "main"] = NEW
    assert hub.load("us/model")[:3] == [60, "us/model", NEW]
    fetched = {path.rpartition("/")[2] for path in hub.requests if path.endswith(".safetensors")}
    assert fetched == {"1.safetensors", "2.safetensors"}
    assert hub.load("us/model", "v1")[0] == 40
    assert "us/model is no folder, and cannot be had from the hub" in hub.load("us/model", "v2")


def test_offline(hub):
    hub.refs["model", "main"] = NEW
    online = hub.load("us/model")
    assert (hub.load("us/model", HF_HUB_OFFLINE="1"), hub.requests) == (online, [])
    assert "cannot be had from the hub" in hub.load("us/adapter", HF_HUB_OFFLINE="1")
    hub.shutdown()
    hub.server_close()
    assert hub.load("us/model") == online


def test_an_adapter_names_its_base_and_revision(hub, tmp_path):
    hub.refs["model", "main"] = NEW
    assert hub.load("us/adapter")[:3] == [40, "us/adapter", ADAPTER]
    next(tmp_path.rglob("adapter_model.safetensors")).unlink()
    assert "has no adapter_model.safetensors" in hub.load("us/adapter", HF_HUB_OFFLINE="1")
