"""Models by their id, from a hub on localhost that can fail."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlparse

import huggingface_hub
import pytest
import transformers as hf
from cases import language_models
from helpers.folders import add_pooling, saved

import anychip
from anychip.models.huggingface import hub, repository

ID, COMMITS = "some/encoder", {"main": "a" * 40, "old": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(urlparse(self.path).path.split("/")[1:])
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def answer(self, parts):
        lists = parts[:5] == ["api", "models", *ID.split("/"), "tree"]
        if not lists and parts[:3] != [*ID.split("/"), "resolve"]:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision, name = (parts[5], "the list") if lists else (parts[3], "/".join(parts[4:]))
        if (commit := COMMITS.get(revision, revision)) not in COMMITS.values():
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if status := self.server.failures.get(name):
            return status, {}, b""
        folder = self.server.root / commit
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if lists:
            entries = [{"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in files.items()]
            return 200, {}, json.dumps(entries).encode()
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name]

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`failures` has a status for a file's name, or for "the list". `models` has each revision's module."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.failures, server.models = tmp_path, {}, {}
    for revision, commit in COMMITS.items():
        server.models[revision] = saved(tmp_path / commit, hf.BertModel)
        language_models.tokenizer().save_pretrained(tmp_path / commit)
        add_pooling(tmp_path / commit, "cls_token" if revision == "old" else "max_tokens")
    address = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
    }
    settings |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
    monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda _: None)  # between its retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status", [403, 429, 500])
@pytest.mark.parametrize("lists", [True, False])
def test_a_fetch_that_fails_is_not_a_missing_file(server, status, lists):
    server.failures |= {"modules.json": status} | ({} if lists else {"the list": 404})
    with pytest.raises(anychip.CompileError, match=rf"Cannot fetch modules\.json of {ID}: .*{status}"):
        hub.load(ID, False)
    del server.failures["modules.json"]
    home = hub.load(ID, False).loaded_from
    assert home.json("modules.json") and home.file("sentence_bert_config.json") is None


@pytest.mark.parametrize("name", ["the list", "config.json", "model.safetensors"])
def test_a_hub_that_is_down_is_named(server, name):
    server.failures[name] = 503
    with pytest.raises(anychip.CompileError, match="503"):
        hub.load(ID, False)


def test_what_was_fetched_serves_offline(server, monkeypatch):
    hub.load(ID, False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    home = hub.load(ID, False).loaded_from
    assert home.file("sentence_bert_config.json") is None
    with pytest.raises(anychip.CompileError, match=r"Cannot fetch tokenizer\.json"):
        home.tokenizer_folder()


def test_a_module_finds_the_revision_that_it_was_loaded_from(server):
    hub.load(ID, False, "old")
    assert repository.of(SimpleNamespace(name_or_path=ID)).commit == COMMITS["old"]
    with pytest.raises(anychip.CompileError, match="at the revision absent"):
        hub.load(ID, False, "absent")
