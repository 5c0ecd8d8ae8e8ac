"""Tokenizers by name, from a stand-in for the Hub on a loopback port."""

import hashlib
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

import jax_pretrain_data as jpd
from jax_pretrain_data._src.cli.main import main
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from tests.storage.hub import use_as_hub
from tests.storage.proxy import Answer, Proxy
from tests.support import causal_loader
from tests.text.support import PLAIN, write_llama_like

NAME, COMMIT = "lab/model", "c0ffee" * 6 + "0123"


class Hub:
    def __init__(self, folder, cache, server):
        self.folder, self.cache, self.requests = folder, cache, server.requests
        self.is_mirror, self.refusals = False, []
        server.fault = self._answer

    def _answer(self, request):
        if self.refusals:
            return self.refusals.pop()
        path = self.folder / request.path.partition("/resolve/")[2].partition("/")[2]
        if not path.is_file():
            headers = {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return Answer(404, headers=headers)
        content = path.read_bytes()
        return Answer(200, content, {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Proxy(None) as server:
        use_as_hub(server, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield Hub(write_llama_like(tmp_path / "model", chat_template=PLAIN), tmp_path / "hub", server)


def identity(path=NAME):
    return load_tokenizer(jpd.Tokenizer(path=path)).identity


def test_a_cache_that_another_program_filled_loads_offline(hub, monkeypatch):
    pytest.importorskip("huggingface_hub", "1", reason="0.x cannot go offline once it has made a request")
    huggingface_hub.hf_hub_download(NAME, "tokenizer.json")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(jpd.ConfigError, match="its tokenizer_config.json .* HF_HUB_OFFLINE is set"):
            identity()
    huggingface_hub.hf_hub_download(NAME, "tokenizer_config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert identity() == identity(hub.folder)


def test_what_was_missed_offline_is_fetched_online(hub, monkeypatch):
    (hub.folder / "chat_template.jinja").write_text("<s>" + PLAIN)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert identity() != identity(hub.folder)
    assert identity() == identity(hub.folder)


def test_a_processors_template_is_not_guessed_to_be_absent(hub, monkeypatch):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(jpd.ConfigError, match="does not say whether .* has a chat_template.json"):
        _ = load_tokenizer(jpd.Tokenizer(path=NAME), for_images=True).identity


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_missing_file_is_asked_for_once(hub, cache_dir, is_mirror):
    hub.is_mirror = is_mirror
    assert identity() == identity(hub.folder)
    assert any(hub.cache.rglob(".no_exist")) != is_mirror  # Only the Hub's own client writes there.
    if not is_mirror:
        shutil.rmtree(cache_dir)
    hub.requests.clear()
    assert identity() == identity(hub.folder)
    assert [request for request in hub.requests if "/resolve/" in request] == [
        f"HEAD /{NAME}/resolve/main/tokenizer.json"
    ]


def test_a_failure_is_never_taken_for_a_missing_file(hub):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(NAME, name)
    hub.refusals = [Answer(400)] * 20
    with pytest.raises(jpd.ConfigError, match=r"the Hub did not give its .* \(400\).* set HF_HUB_OFFLINE=1"):
        identity()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "It is gated: accept its terms"),
        (403, "GatedRepo", "It is gated: accept its terms"),
        (401, "RepoNotFound", "private or gated"),
        (403, None, "private or gated"),
    ],
)
def test_a_refusal_names_hf_token(hub, status, code, message):
    hub.refusals = [Answer(status, headers={"X-Error-Code": code})] * 5
    with pytest.raises(jpd.ConfigError, match=f"tokenizer.path: .*{message}.* set HF_TOKEN"):
        identity()


def test_a_rate_limit_is_waited_out(hub):
    pytest.importorskip("huggingface_hub", "1.2.1", reason="older ones give up")
    hub.refusals = [Answer(429, headers={"RateLimit": '"resolvers";r=0;t=0'})] * 2
    assert identity() == identity(hub.folder) and not hub.refusals


class TestTheCache:
    @pytest.fixture
    def start(self, hub, tmp_path):
        """What a new host makes of the tokenizer, and whether it has called the Hub."""

        def start(path=NAME, revision=None, **keys):
            shutil.rmtree(hub.cache, ignore_errors=True)
            hub.requests.clear()
            source, tokenizer = [{"text": "a b"}], {"path": path, "revision": revision}
            loader = causal_loader(source, 8, "none", tokenizer=tokenizer, **keys)
            return json.dumps(iter(loader).get_state()), bool(hub.requests)

        return start

    def test_later_starts_make_no_call_and_have_the_same_state(self, hub, start):
        state = start(hub.folder)[0]
        assert start() == (state, True)
        assert start() == start(cache="require") == (state, False)
        assert start(revision="v2") == (state, True)

    def test_a_branch_stays_where_it_was_until_a_rebuild(self, hub, start):
        before = start()[0]
        with (hub.folder / "tokenizer.json").open("a") as definition:
            definition.write("\n")
        after = start(hub.folder)[0]
        assert start() == (before, False) and before != after
        assert start(cache="rebuild") == (after, True) and start() == (after, False)

    def test_a_cache_that_lacks_it_and_cannot_be_written_still_serves(self, hub, start, tmp_path):
        state = start(hub.folder)[0]
        (tmp_path / "file").touch()
        for keys in ({"cache": "require"}, {"cache_dir": tmp_path / "file/cache"}):
            assert start(**keys) == start(**keys) == (state, True)

    def test_the_home_folder_keeps_no_branch(self, start, tmp_path, monkeypatch):
        monkeypatch.delenv("JPD_CACHE_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
        assert start()[1] and start()[1]

    @pytest.mark.parametrize("place", [100, -30])
    def test_a_damaged_copy_is_fetched_again(self, start, cache_dir, place):
        state = start()[0]
        (entry,) = cache_dir.glob("*/tokenizer/*")
        content = bytearray(entry.read_bytes())
        content[place] ^= 1
        entry.write_bytes(content)
        assert start() == (state, True) and start() == (state, False)

    def test_what_was_guessed_offline_is_not_kept(self, hub, start, monkeypatch):
        (hub.folder / "chat_template.jinja").write_text("<s>" + PLAIN)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            huggingface_hub.hf_hub_download(NAME, name)
        with monkeypatch.context() as offline:
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            causal_loader([{"text": "a b"}], 8, "none", tokenizer={"path": NAME})
        assert start() == (start(hub.folder)[0], True)


def test_pruning_spares_the_tokenizer_of_a_transform(hub, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    keys = {"sources": {"a": {"format": "text", "path": f"{tmp_path}/a.txt"}}, "batch_size": 1}
    keys["transforms"] = [{"kind": "tokenize_text", "length": 8, "tokenizer": {"path": NAME}}]
    (tmp_path / "run.yaml").write_text(json.dumps(keys | {"cache_dir": f"{tmp_path}/shared"}))
    assert main(["prepare", f"--config={tmp_path}/run.yaml"]) == 0
    assert main(["cache", f"--config={tmp_path}/run.yaml", "--prune", "--days=0", "--yes"]) == 0
    assert any(tmp_path.glob("shared/v2/tokenizer/*"))
