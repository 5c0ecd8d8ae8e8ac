"""hf:// paths, against a stand-in for the Hub."""

import concurrent.futures
import json
import pickle
import threading
import time
import traceback

import huggingface_hub
import pytest
from huggingface_hub import constants

import jax_pretrain_data as jpd
from jax_pretrain_data._src.storage.filesystem import FileSystem
from jax_pretrain_data._src.storage.paths import find_files, has_suffix
from tests.storage.proxy import Answer, Proxy
from tests.storage.support import filesystem, in_new_process, noise, read_ranges
from tests.support import causal_loader, segments

NAMES = ["a.txt", "data/2.txt", "data/10.txt", "data/deep/x y#%é?.txt", "data/.hidden.txt", "other/b.txt"]


@pytest.fixture(autouse=True)
def first_commit(hub):
    hub.push({name: name.encode() for name in NAMES} | {"big.bin": noise(5_000_000), "empty": b""})


def contents(path):
    return [file.read(0, file.size).decode() for file in find_files(FileSystem(), path, has_suffix(".txt"))]


def test_files_folders_and_globs(hub):
    assert contents(f"{hub.url}/a.txt") == ["a.txt"]
    assert contents(f"{hub.url}/data") == contents(f"{hub.url}//data/") == NAMES[1:4]
    assert contents(f"{hub.url}/*/?.txt") == ["data/2.txt", "other/b.txt"]
    assert contents(hub.url) == contents(f"{hub.url}/**/*.txt") == [*NAMES[:4], NAMES[5]]
    for path in ("b.txt", "data/3.txt", "a.txt/b", "none/*.txt"):
        with pytest.raises(jpd.ConfigError, match="matches no file"):
            contents(f"{hub.url}/{path}")


def test_the_hubs_own_client_finds_the_same_files_by_the_same_routes(hub):
    ours = {(file.path, file.size, file.version) for file in FileSystem().under(f"{hub.url}/data")}
    our_routes, api = {one.partition("?")[0] for one in hub.requests}, huggingface_hub.HfApi()
    hub.requests.clear()
    commit = api.dataset_info("lab/set", revision="main").sha
    list(api.list_repo_tree("lab/set", revision=commit, repo_type="dataset"))
    listed = api.list_repo_tree("lab/set", "data", recursive=True, revision=commit, repo_type="dataset")
    theirs = {(f"{hub.url}/{one.path}", one.size, one.blob_id) for one in listed if one.path in NAMES[:4]}
    assert ours == theirs and our_routes == {one.partition("?")[0] for one in hub.requests}


@pytest.mark.parametrize("revision", ["v1.0", "refs/convert/parquet", "refs/pr/3", "team/x"])
def test_revisions(hub, revision):
    commit = hub.push({"a.txt": b"other"}, revision)
    assert contents(f"{hub.url}@{revision.replace('team/', 'team%2F')}/*.txt") == ["other"]
    hub.requests.clear()
    assert contents(f"{hub.url}@{commit}") == ["other"] and not any("revision" in one for one in hub.requests)


def test_only_the_ranges_are_fetched_and_the_hub_is_asked_once_where(hub):
    files, whole = FileSystem(), noise(5_000_000)
    file = files.file(f"{hub.url}/big.bin")
    assert file.read(5, 10) == whole[5:15]
    assert read_ranges(file, (4_000_000, 9), (100, 3)) == whole[4_000_000:4_000_009] + whole[100:103]
    assert files.traffic.bytes_read == 22 and sum("/resolve/" in one for one in hub.requests) == 1
    hub.signature = "renewed"
    assert file.open().read() == whole and files.file(f"{hub.url}/empty").open().read() == b""
    assert pickle.loads(pickle.dumps(files)).file(file.path).read(0, 4) == whole[:4]
    assert (hub.tokens, hub.store_tokens) == ({"Bearer hf_secret"}, {None})


def test_reads_at_once_share_one_signed_url_and_one_renewal(hub):
    files, whole = FileSystem(), noise(5_000_000)
    ranges = [(offset, 10) for offset in range(0, 5_000_000, 250_000)]
    for resolves, hub.signature in enumerate(["first", "renewed"], 1):
        hub.store_faults = ["fail"]  # which is no reason to ask the Hub again
        read = read_ranges(files.file(f"{hub.url}/big.bin"), *ranges)
        assert read == b"".join(whole[offset : offset + size] for offset, size in ranges)
        assert sum("/resolve/" in one for one in hub.requests) == resolves
    assert b"signature=" not in pickle.dumps(files)


def test_a_file_that_the_hub_serves_itself_is_read_with_the_token(hub):
    hub.in_git.add("a.txt")
    assert FileSystem().file(f"{hub.url}/a.txt").read(1, 3) == b".tx"
    assert hub.tokens == {"Bearer hf_secret"} and not hub.store_requests


def test_a_redirect_within_the_hub_is_followed_once_and_with_the_token(hub):
    file = FileSystem().file(f"{hub.url}/a.txt")
    hub.requests.clear()
    hub.push({"other/b.txt": b"moved"}, "renamed")
    hub.faults = [Answer(307, headers={"Location": "/datasets/lab/set/resolve/renamed/other/b.txt"})]
    assert file.read(0, 2) + file.read(2, 3) == b"moved" and len(hub.requests) == 2
    assert (hub.tokens, hub.store_tokens) == ({"Bearer hf_secret"}, {None})


def test_a_gated_file_is_named_and_read_once_the_terms_are_accepted(hub):
    file = FileSystem().file(f"{hub.url}/a.txt")
    hub.faults = [Answer(403, headers={"X-Error-Code": "GatedRepo"})]
    with pytest.raises(PermissionError, match="accept its terms.*hf://datasets/lab/set/a.txt"):
        file.read(0, 1)
    assert file.read(0, 1) == b"a"


def lines(path, **keys):
    source = jpd.sources.Text(path=path)
    loader = causal_loader(
        source, 8, "none", tokenizer={"path": "bytes"}, batch_size=2, shuffle=False, **keys
    )
    return [bytes(ids[:-1]).decode() for ids in segments(loader.batch(0))]


def test_a_revision_keeps_its_commit_for_all_that_share_the_cache(hub, tmp_path, monkeypatch):
    hub.push({"1.txt": b"one", "2.txt": b"two"})
    assert lines(hub.url) == ["one", "two"]
    newer = hub.push({"1.txt": b"one", "2.txt": b"new"})
    hub.requests.clear()
    assert in_new_process(lines, hub.url) == ["one", "two"]
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert lines(hub.url, cache="require") == ["one", "two"] and not hub.requests
        with pytest.raises(jpd.ConfigError, match="HF_HUB_OFFLINE is set"):
            lines(hub.url, cache_dir=tmp_path)
    assert lines(f"{hub.url}@{newer}") == lines(hub.url, cache_dir=tmp_path) == ["one", "new"]
    assert lines(hub.url, cache="rebuild") == lines(hub.url) == ["one", "new"]


def test_the_cache_in_the_home_folder_follows_a_branch(hub, monkeypatch):
    monkeypatch.delenv("JPD_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for text in ("old", "new"):
        hub.push({"a.txt": f"{text}\nx".encode()})
        assert lines(hub.url) == [text, "x"]


def test_hosts_that_start_during_pushes_agree(hub):
    commits = [hub.push({"a.txt": b"%d\nx" % number}) for number in range(4)]
    answer, all_have_asked = hub.server.fault, threading.Barrier(4, timeout=60)

    def with_a_commit_for_each(request):
        if "/revision/" not in request.path:
            return answer(request)
        return Answer(200, json.dumps({"id": "lab/set", "sha": commits[all_have_asked.wait()]}).encode())

    hub.server.fault = with_a_commit_for_each
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lines, [hub.url] * 4)
    assert others == [first] * 3


def test_failures_that_pass_are_retried(hub):
    limited = Answer(429, headers={"RateLimit": '"api";r=0;t=1'})
    hub.faults = ["fail", limited, None, "reset", None, "throttle"]
    hub.store_faults = ["reset", "fail", Answer(206, b"a.", {"Content-Range": "bytes 0-4/5"}), "stall"]
    start = time.monotonic()
    assert filesystem({"timeout": 0.3}).file(f"{hub.url}/a.txt").read(0, 5) == b"a.txt"
    assert not hub.faults + hub.store_faults and time.monotonic() - start >= 1


@pytest.mark.parametrize("answered", range(4), ids=["commit", "first page", "next page", "signed URL"])
def test_each_request_keeps_to_the_timeout_and_the_retries(hub, answered):
    hub.faults = [None] * answered + ["stall", "fail"]
    with pytest.raises(OSError, match="answered 503, after 1 retries"):
        filesystem({"timeout": 0.3, "retries": 1}).file(f"{hub.url}/a.txt").read(0, 1)
    assert len(hub.requests) == answered + 2


def test_a_mirrors_link_to_another_server_is_not_followed(hub):
    with Proxy(None) as other:
        other.fault = lambda request: "deny"
        link = f'<http://127.0.0.1:{other.port}/tree?recursive=false&cursor=0>; rel="next"'
        hub.faults = [None, Answer(200, b"[]", {"Link": link})]
        assert contents(f"{hub.url}/a.txt") == ["a.txt"] and not other.requests


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("reset", "after 1 retries"),
        ("deny", "answered 403"),
        (Answer(200, b"a.txt"), "not with the bytes that were asked for"),
        (Answer(206, b"a.", {"Content-Range": "bytes 0-1/5"}), "not with the bytes"),
        (Answer(206, b".t", {"Content-Range": "bytes 1-2/9"}), "not with the bytes"),
    ],
)
def test_wrong_bytes_are_never_taken_and_errors_hold_no_secret(hub, fault, message):
    hub.store_faults = [fault] * 2
    with pytest.raises(OSError, match=f"{message}.*hf://datasets/lab/set/a.txt") as raised:
        filesystem({"retries": 1}).file(f"{hub.url}/a.txt").read(1, 2)
    shown = "".join(traceback.format_exception(raised.value))
    assert "hf_secret" not in shown and "signature=" not in shown


@pytest.mark.parametrize(
    ("path", "fault", "message"),
    [
        ("hf://datasets/lab/typo", None, "Check the name. If it is private or gated, set HF_TOKEN"),
        ("hf://lab/set", None, "starts with hf://datasets/"),
        ("hf://datasets/lab/set@v9", None, "no such branch, tag or commit"),
        ("hf://datasets/lab/set", Answer(403, headers={"X-Error-Code": "GatedRepo"}), "accept its terms"),
        ("hf://datasets/lab/set", Answer(200, b'{"id": "lab/set", "sha": "../x"}'), "does not answer as the"),
        ("hf://datasets/lab/set", Answer(200, b"<html>"), "does not answer as the Hub does"),
        (f"hf://datasets/lab/set@{'0' * 40}", Answer(200, b"[1]"), "does not answer as the Hub does"),
        ("hf://datasets/lab/a--b", None, "Check the name"),
        ("hf://datasets/set", None, "not of the form hf://datasets/owner/name"),
        ("hf://datasets/lab/*/a.txt", None, "not of the form"),
        ("hf://datasets/lab/set@/a.txt", None, "not of the form"),
        ("hf://me:hf_secret@datasets/lab/set", None, "not of the form"),
        ("https://huggingface.co/datasets/lab/set", None, "not of the form hf://"),
    ],
)
def test_bad_paths(hub, path, fault, message):
    hub.faults = [fault]
    with pytest.raises(jpd.ConfigError, match=f"^sources.data.path: .*{message}") as raised:
        lines(path)
    assert "hf_secret" not in str(raised.value)


def test_nothing_is_written(hub):
    with pytest.raises(OSError, match="only read"):
        FileSystem()._write(f"{hub.url}/new")
    with pytest.raises(jpd.ConfigError, match="^cache_dir: "):
        lines(hub.url, cache_dir=hub.url)
