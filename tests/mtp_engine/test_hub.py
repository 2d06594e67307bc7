"""Downloads, by the real hub client from a small hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from dataset.tokenize.tokenizer import load_tokenizer, tokenizer_commit
from mtp_engine import Engine, EngineConfig, ModelError
from mtp_engine.checkpoint import locate
from mtp_engine.server.schema import ChatBody, Message
from mtp_engine.server.vocabulary import Vocabulary
from tests.mtp_engine import tiny

OLD, NEW = "a" * 40, "b" * 40
REFS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `org/model`, with a folder for each commit. It answers 403 while `is_down`.

    With `is_mirror` it lists no files, and its 404 does not say what is missing.
    """
    state = SimpleNamespace(asked=[], is_down=False, is_mirror=False, root=tmp_path)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            route = self.path.partition("?")[0].partition("/org/model/")[2] or "revision/main"
            kind, ref, *name = route.split("/")
            commit, headers, body = REFS.get(ref), {}, b""
            if state.is_down or commit is None:
                status = 403 if state.is_down else 404
                headers = {} if state.is_down else {"X-Error-Code": "RevisionNotFound"}
            elif kind == "tree" and state.is_mirror:
                status = 404
            elif kind == "resolve":
                file, headers = tmp_path.joinpath(commit, *name), {"X-Repo-Commit": commit}
                status, body = (200, file.read_bytes()) if file.exists() else (404, b"")
                headers["ETag"] = hashlib.sha1(body).hexdigest()
                headers |= {} if body or state.is_mirror else {"X-Error-Code": "EntryNotFound"}
            else:
                files = [
                    {
                        "type": "file",
                        "path": f.name,
                        "rfilename": f.name,
                        "size": f.stat().st_size,
                        "oid": hashlib.sha1(f.read_bytes()).hexdigest(),
                    }
                    for f in (tmp_path / commit).iterdir()
                    if not name
                ]
                info = {"id": "org/model", "sha": commit, "siblings": files}
                status, body = 200, json.dumps(files if kind == "tree" else info).encode()
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        files = state.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", state.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        # transformers keeps its first client, and with it that hub's address.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield state
        server.shutdown()


def load(name="org/model", **options):
    with Engine(name, EngineConfig(runner="cpu", threads=1, **options)) as engine:
        return engine


def test_the_shards_that_the_index_names_are_downloaded_and_no_others(hub):
    folder = hub.root / NEW
    tiny.save_model(folder, shard="100KB")
    index, first = folder / "model.safetensors.index.json", min(folder.glob("*.safetensors"))
    index.write_text(index.read_text().replace(first.name, "mtp.safetensors"))
    first.rename(folder / "mtp.safetensors")
    (folder / "model-fp8.safetensors").write_text("another format")
    assert load().config.revision == NEW
    assert not any("fp8" in path for path in hub.asked)
    hub.asked.clear()
    assert (load().warnings, hub.asked) == ([], [])


@pytest.mark.parametrize("shard", ["100KB", "1GB"])
def test_weights_are_downloaded_from_a_mirror_that_cannot_list_files(hub, shard):
    tiny.save_model(hub.root / NEW, shard=shard)
    hub.is_mirror = True
    assert load().config.revision == NEW


def test_a_shard_without_an_index_is_downloaded(hub):
    folder = hub.root / NEW
    tiny.save_model(folder)
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    assert load().config.revision == NEW


def test_a_failed_download_is_not_blamed_on_the_checkpoint(hub):
    tiny.save_model(hub.root / NEW)
    locate("org/model", config_only=True)
    hub.is_down = True
    with pytest.raises(ModelError, match="available on the hub"):
        load()


def test_a_revision_chooses_the_commit(hub):
    tiny.save_model(hub.root / OLD, max_position_embeddings=64)
    tiny.save_model(hub.root / NEW)
    for revision, commit, context in (("v1", OLD, 64), (None, NEW, 160), (OLD, OLD, 64)):
        engine = load(revision=revision)
        assert (engine.config.revision, engine.context_length) == (commit, context)
    with pytest.raises(ModelError, match="Check the name and --revision"):
        load(revision="v9")
    with pytest.raises(ModelError, match="--revision is for a model on the hub"):
        load(str(hub.root / OLD), revision="v1")
    assert load(str(hub.root / OLD)).config.revision is None


def save_tokenizer(folder, first, **options):
    words = {f"{first}{i}": i for i in range(tiny.VOCAB)}
    codec = Tokenizer(models.WordLevel(words, f"{first}0"))
    PreTrainedTokenizerFast(tokenizer_object=codec, **options).save_pretrained(folder)


def test_a_revision_chooses_the_tokenizer_too(hub):
    for commit, revision in ((OLD, "v1"), (NEW, None)):
        save_tokenizer(hub.root / commit, commit[0])
        assert load_tokenizer("org/model", revision).decode([5]) == f"{commit[0]}5"
        assert tokenizer_commit("org/model", revision) == commit
        assert Vocabulary("org/model", revision).tokenizer.decode([5]) == f"{commit[0]}5"
    assert tokenizer_commit(str(hub.root / OLD)) is None


def test_serve_fetches_the_chat_template_of_a_tokenizer_that_the_engine_cached(hub):
    tiny.save_model(hub.root / NEW)
    save_tokenizer(hub.root / NEW, "w", chat_template="w7")
    load()
    assert list(hub.root.glob("cache/*/snapshots/*/tokenizer.json"))
    chat = ChatBody(messages=[Message("user", "a")])
    assert Vocabulary("org/model").encode_chat(chat, 10) == ([7], "")
    hub.asked.clear()
    assert (Vocabulary("org/model").encode_chat(chat, 10), hub.asked) == (([7], ""), [])


def test_stop_tokens_that_the_cache_lacks_are_fetched_or_warned_of(hub):
    tiny.save_model(hub.root / NEW)
    (hub.root / NEW / "generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    load()
    next(hub.root.glob("cache/*/snapshots/*/generation_config.json")).unlink()
    hub.is_down = True
    [warning] = load().warnings
    assert "the cache lacks generation_config.json of org/model" in warning
    hub.is_down = False
    engine = load()
    assert (engine._model.eos_token_ids, engine.warnings) == ({2, 7}, [])


@pytest.mark.parametrize("save", [tiny.save_qwen, tiny.save_model], ids=["missing", "copied"])
def test_without_its_own_generation_config_the_tokenizers_eos_stops_a_reply_too(hub, save):
    folder = hub.root / NEW
    save(folder)
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    added = [{"id": 8, "content": "<|im_start|>"}, {"id": 9, "content": "<|im_end|>"}]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    assert load()._model.eos_token_ids == {tiny.EOS, 9}
    hub.asked.clear()
    assert (load().warnings, hub.asked) == ([], [])
