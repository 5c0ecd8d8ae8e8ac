"""`tokenizer.append_eos`, and `loader.tokenizer`."""

import json

import numpy as np
import pytest

import jax_pretrain_data as jpd
from tests.support import causal_loader, joined, segments, state_after
from tests.text.support import PLAIN, SMOLLM, byte_encoder, chat, shown, write_llama_like

BARE = {"path": "bytes", "append_eos": False}


@pytest.mark.parametrize("parse", [None, True])
@pytest.mark.parametrize("method", ["concat", "best_fit", "none"])
def test_documents_get_no_end_token(tmp_path, method, parse):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in ("ab", "", "c")))

    def documents(**keys):
        tokenizer = {"path": "bytes", "parse_special_tokens": parse, **keys}
        loader = causal_loader(
            jpd.sources.Json(path=path), 8, method, tokenizer=tokenizer, epochs=1, shuffle=False
        )
        return sorted(segments(joined(loader)))

    assert documents() == [[97, 98, 256], [99, 256], [256]]
    assert documents(append_eos=False) == [[97, 98], [99]]


def test_a_template_still_writes_its_end_token_and_a_completion_gets_none():
    encoder = byte_encoder(PLAIN, append_eos=False)
    assert shown(chat("user", "Hi", "assistant", "Ho"), encoder).endswith("«Ho<eos>»\n")
    assert shown({"prompt": "Hi", "completion": " you"}, encoder) == "Hi« you»"


def test_a_state_with_end_tokens_does_not_resume_without():
    state = state_after(causal_loader(["abc", "de"], 4, tokenizer={"path": "bytes"}), 1)
    with pytest.raises(jpd.ConfigError, match="tokenizer"):
        iter(causal_loader(["abc", "de"], 4, tokenizer=BARE)).set_state(state)


def test_what_needs_an_end_token_says_so():
    with pytest.raises(jpd.ConfigError, match="fill_in_middle needs the end token"):
        jpd.transforms.FillInMiddle(rate=1, prefix=1, suffix=2, middle=3).bind(
            jpd.ext.Vocabulary(byte_encoder(append_eos=False))
        )
    rng = np.random.default_rng(0)
    with pytest.raises(jpd.ConfigError, match="pad_id"):
        jpd.transforms.TokenizeText(length=3, tokenizer=BARE).random_map({"text": "a"}, rng)
    row = jpd.transforms.TokenizeText(length=3, tokenizer=BARE, pad_id=0).random_map({"text": "a"}, rng)
    assert row["input_ids"].tolist() == [97, 0, 0]


def test_the_loaders_tokenizer_gives_the_ids_of_its_batches():
    text = "Tides, <|im_end|> and 猫."
    loader = causal_loader([text], 32, "none", tokenizer={"path": SMOLLM})
    tokenizer, batch = loader.tokenizer, loader.batch(0)
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (49152, None, 2)
    assert segments(batch)[0] == [*tokenizer.encode(text), 2]
    assert tokenizer.decode(batch["input_ids"][0][batch["segment_ids"][0] > 0]) == text + "<|im_end|>"
    assert (tokenizer.encode(""), tokenizer.decode([]), tokenizer.decode(2)) == ([], "", "<|im_end|>")
    for wrong in (batch["input_ids"], [-100], [0.5]):
        with pytest.raises(ValueError, match="one row of ids"):
            tokenizer.decode(wrong)
    with pytest.raises(ValueError, match="one string"):
        tokenizer.encode([text])


def test_the_loaders_tokenizer_names_the_ends_of_documents(tmp_path):
    keys = {"path": write_llama_like(tmp_path), "append_eos": False}
    loader = causal_loader(["a"], 4, "none", tokenizer=keys)
    assert (loader.tokenizer.bos_id, loader.tokenizer.eos_id) == (1, 2)
    assert segments(loader.batch(0))[0] == [1, *loader.tokenizer.encode("a")]
    assert causal_loader([[1, 2]], 4).tokenizer is None
