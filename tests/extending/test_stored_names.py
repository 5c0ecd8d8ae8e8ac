"""Salts and states hold a name that subclasses inherit."""

import dataclasses

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data import ext
from tests.support import assert_same_batch, state_after


def loader(tmp_path, format=jpd.sources.Text, transform=jpd.transforms.NextToken(), **source):  # noqa: B008
    if not (path := tmp_path / "a.txt").exists():
        path.write_text("".join(f"line number {number} of the file\n" for number in range(20)))
    keys = {"tokenizer": {"path": "bytes"}, "packing": {"method": "none", "length": 32}, "batch_size": 8}
    return jpd.Loader(sources={"a": format(path=path, **source)}, transforms=[transform], **keys)


def subclass(base, **members):
    return type("Mine", (base,), members)


def test_an_empty_subclass_gives_the_same_batches_and_resumes_the_same_states(tmp_path):
    def run(change):
        sentinels = {"prefix": 256, "suffix": 257, "middle": 258}
        preprocess = [change(jpd.transforms.FillInMiddle)(rate=0.5, **sentinels)]
        masking = change(jpd.transforms.MaskTokens)()
        return loader(tmp_path, change(jpd.sources.Text), masking, preprocess=preprocess)

    ours, theirs = run(lambda base: base), run(subclass)
    assert_same_batch(ours.batch(0), theirs.batch(0))
    iter(theirs).set_state(state_after(ours, 1))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise(ext.BatchTransform):
    def bind(self, spec, context):
        after = spec.with_fields({"noise": ext.Field("float64", (1,))})
        return ext.Bound(after, lambda batch: {"noise": context.uniform(batch, 1)})


@pytest.mark.parametrize(("members", "is_same"), [({}, False), ({"stored_name": "Noise"}, True)])
def test_your_own_class_goes_by_its_name_unless_it_declares_one(tmp_path, members, is_same):
    first, second = (
        loader(tmp_path, transform=kind()).batch(0) for kind in (Noise, subclass(Noise, **members))
    )
    assert (first["noise"] == second["noise"]).all() == is_same
