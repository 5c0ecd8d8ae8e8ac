"""The first `next()` compares real processes, and nothing else communicates."""

import json

import pytest

from tests.multihost import comparing
from tests.multihost.launcher import launch

pytestmark = pytest.mark.xdist_group("comparing")


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparing")
    for name, lines in {"whole/1.txt": "abcd", "whole/2.txt": "efgh", "part/1.txt": "abcd"}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("\n".join(lines))
    launch(comparing.__file__, [folder], folder, processes=2)
    return [json.loads((folder / f"{number}.json").read_text()) for number in range(2)]


def test_hosts_that_agree_are_compared_once_and_in_the_callers_thread(said):
    for host in said:
        assert host["exchanges before next"] == 0
        assert host["alike"] == ["batch"] * 3
        assert host["exchanges"] == ["MainThread"]


@pytest.mark.parametrize(
    ("case", "key"),
    [
        ("file", "sources.web (its data)"),
        ("mapped", "sources.web (its data)"),
        ("restored apart", "the iterator's step"),
        ("more steps", "steps"),
    ],
)
def test_every_host_is_refused_at_its_first_next(said, case, key):
    assert said[0][case] == said[1][case]
    assert said[0][case].startswith(f"{key} differs between process 0 and process 1. ")
    assert said[0][case].endswith("\nallow: [unchecked_hosts]")


def test_another_next_is_refused_alike_without_waiting_for_the_others(said):
    assert said[1]["again"] == [said[1]["file"], 0]


@pytest.mark.parametrize(
    ("case", "outcome"),
    [("restored", "batch"), ("no steps left", "end"), ("retired", "batch"), ("source allowed", "batch")],
)
def test_hosts_that_would_give_the_same_batches_carry_on(said, case, outcome):
    assert [host[case] for host in said] == [outcome] * 2


def test_one_host_iterates_alone_after_check_hosts_or_with_allow(said):
    assert said[1]["alone"] == ["batch", "batch"]
    assert said[0]["allowed, but asked"].startswith("sources.web (its data) differs")
