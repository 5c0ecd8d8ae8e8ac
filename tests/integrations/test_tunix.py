"""The Tunix adapter on a stand-in for Tunix's loop. scripts/check_tunix.py runs the real one."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.loader.graph import HostSharding
from jax_pretrain_data.transforms import Convention, NextToken
from jax_pretrain_data.tunix import train
from tests.support import causal_loader, numbered_documents

DOCUMENTS = numbered_documents([2, 3, 4] * 10)


def default_loss(model, input_tokens, input_mask, positions, attention_mask, images=None):
    return model(input_tokens, positions, None, attention_mask)


@pytest.fixture(autouse=True)
def tunix(monkeypatch):
    monkeypatch.setitem(sys.modules, "tunix.sft.peft_trainer", SimpleNamespace(_default_loss_fn=default_loss))


class Model:
    def __init__(self, flash=False):
        self.config, self.calls = SimpleNamespace(use_flash_attention=flash), []

    def __call__(self, tokens, positions, cache, mask, segment_ids=None):
        self.calls.append(SimpleNamespace(tokens=tokens.tolist(), mask=mask, segment_ids=segment_ids))


class Qwen3(Model):
    __module__ = "tunix.models.qwen3.model"


class Trainer:
    """Like Tunix's, it saves its last checkpoint without metadata."""

    def __init__(self, max_steps, checkpoint=(0, {}), model=None, accumulation=None):
        self.config = SimpleNamespace(max_steps=max_steps, gradient_accumulation_steps=accumulation)
        self.model, self.loss_fn = model or Model(), default_loss
        self.data_hooks = self.gen_model_input_fn = None
        self.iter_steps, self._restored_custom_metadata = checkpoint
        self.checkpoint_manager = SimpleNamespace(save=self._save)

    def _save(self, step, custom_metadata=None):
        self.checkpoint = step, json.loads(json.dumps(custom_metadata))

    @property
    def train_steps(self):
        return self.iter_steps

    def with_gen_model_input_fn(self, function):
        self.gen_model_input_fn = function

    def with_loss_fn(self, function):
        self.loss_fn = function

    def train(self, train_ds, eval_ds):
        while batch := self.data_hooks.load_next_train_batch(self):
            self.loss_fn(self.model, **self.gen_model_input_fn(batch))
            self.iter_steps += 1
        self.evaluations = [
            list(iter(lambda: self.data_hooks.load_next_eval_batch(self), None)) for _ in "ab"
        ]
        self.checkpoint_manager.save(self.train_steps)


def loader(method="best_fit", **keys):
    usual = {"transforms": [NextToken(), Convention(name="tunix")], "batch_size": 2}
    return causal_loader(DOCUMENTS, 8, method, **usual | keys)


def test_a_token_sees_only_its_own_record_up_to_itself():
    train(trainer := Trainer(1), loader())
    (call,), records = trainer.model.calls, {token: ids for ids in DOCUMENTS for token in ids}
    for tokens, mask in zip(call.tokens, call.mask, strict=True):
        for token, sees in zip(tokens, mask, strict=True):
            seen = list(itertools.compress(tokens, sees))
            assert not token or seen == [earlier for earlier in records[token] if earlier <= token]


def test_a_resume_goes_on_where_the_last_checkpoint_stopped_and_reads_no_earlier_batch(monkeypatch):
    train(straight := Trainer(8), loader())
    train(stopped := Trainer(4), loader())
    resuming, built, draw = loader(prefetch=0), [], HostSharding.__getitem__
    monkeypatch.setattr(
        HostSharding, "__getitem__", lambda self, step: built.append(step) or draw(self, step)
    )
    train(resumed := Trainer(8, stopped.checkpoint), resuming)
    tokens = [call.tokens for call in resumed.model.calls]
    assert tokens == [call.tokens for call in straight.model.calls[4:]]
    assert built == [4, 5, 6, 7]

    with pytest.raises(jpd.ConfigError, match="seed"):
        train(Trainer(8, stopped.checkpoint), loader(seed=1))
    with pytest.raises(jpd.ConfigError, match="Tunix has taken 4 batches, but the loader is at step 0"):
        train(Trainer(8, (4, {})), loader())


def test_each_evaluation_reads_all_the_held_out_records():
    whole = loader(holdout=0.5)
    train(trainer := Trainer(1), whole, whole.validation())
    expected = [batch["input_tokens"].tolist() for batch in whole.validation()]
    assert [[batch["input_tokens"].tolist() for batch in read] for read in trainer.evaluations] == [
        expected
    ] * 2


def test_flash_attention_gets_segment_ids_or_no_packed_rows():
    train(trainer := Trainer(1, model=Qwen3(flash=True)), loader())
    assert trainer.model.calls[0].segment_ids.tolist() == loader().batch(0)["segment_ids"].tolist()
    train(Trainer(1, model=Model(flash=True)), loader(method="none"))
    with pytest.raises(jpd.ConfigError, match="use_flash_attention: it ignores attention_mask"):
        train(Trainer(1, model=Model(flash=True)), loader())


def test_a_loss_gets_the_fields_that_it_names():
    trainer, given = Trainer(1), []
    trainer.loss_fn = lambda model, source_ids: given.append(source_ids.tolist())
    train(trainer, loader())
    assert given == [[0, 0]]
    trainer.loss_fn = lambda model, chosen_ids: None
    with pytest.raises(jpd.ConfigError, match="its loss takes `chosen_ids`, which batches lack"):
        train(trainer, loader())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transforms": [NextToken()]}, "name: tunix"),
        ({"accumulation_steps": 2}, "accumulation_steps: Tunix accumulates whole batches"),
        (
            {"packing": {"overlong": "split"}},
            "(?s)packing: Tunix cannot train the last token.*dropped_labels",
        ),
        ({"steps": 7}, "7 batches end within an accumulation of 2.* max_steps to 3"),
        ({}, "evaluation: this loader never ends"),
    ],
)
def test_a_loader_that_does_not_fit_is_refused(keys, message):
    with pytest.raises(jpd.ConfigError, match=message):
        train(Trainer(None, accumulation=2), loader(**keys), loader(**keys))


def test_a_tunix_whose_hooks_have_moved_is_refused():
    del (trainer := Trainer(1))._restored_custom_metadata
    with pytest.raises(jpd.ConfigError, match="no PeftTrainer._restored_custom_metadata.*tunix==0.1.7"):
        train(trainer, loader())
    sys.modules["tunix.sft.peft_trainer"]._default_loss_fn = lambda model, tokens: None
    with pytest.raises(jpd.ConfigError, match="has no _default_loss_fn"):
        train(Trainer(1), loader())
