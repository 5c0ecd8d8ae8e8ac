"""`count_bytes` gives each target the bytes of its text."""

import json
import unicodedata

import huggingface_hub
import pytest

import jax_pretrain_data as jpd
from tests.support import causal_loader, joined, segments
from tests.text.support import SMOLLM, chat
from tests.text.tokenizers.test_sentencepiece import train

GPT_2 = "openai-community/gpt2"
COUNTING = [{"kind": "next_token"}, {"kind": "count_bytes"}]
TEXTS = [
    "The tide turns  twice a day.\n\n\tOr so\r\n",
    "Größe, ĠĊ, Ωμέγα, Привет, שלום, مرحبا, हिन्दी, ไทย",
    "日本語と한국어",
    "🙂 👩‍👩‍👧 🇳🇴 𝔘",
    "so <0x41>, <unk>, <eos> and <|endoftext|> are text",
    unicodedata.normalize("NFD", "déjà vu"),
    "x",
]


def write_metaspace(folder, scheme):
    """A tokenizer.json like Llama 2's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "t", "T", "▁t", "▁T"]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    model = {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": ["▁ t", "▁ T"]}
    definition = {
        "added_tokens": [{"id": i, "content": name, **flags} for i, name in enumerate(pieces[:3])],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False},
        "model": {"type": "BPE", "byte_fallback": True, **model},
    }
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return {"path": folder, "bos_id": 1, "eos_id": 2}


@pytest.fixture(scope="module", params=["bytes", "gpt2", "smollm", "sentencepiece", "first", "always"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "sentencepiece":
        keys = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        return {"path": train(folder / "a.model", model_type="bpe", byte_fallback=True, **keys), "bos_id": 1}
    named = {"bytes": ("bytes", 257), "gpt2": (GPT_2, 50256), "smollm": (SMOLLM, 1)}
    if request.param in named:
        return dict(zip(("path", "bos_id"), named[request.param], strict=True))
    return write_metaspace(folder, request.param)


def counted(records, tokenizer, length=128, method="none", transforms=COUNTING, **keys):
    keys |= {"tokenizer": tokenizer, "transforms": transforms, "epochs": 1, "shuffle": False}
    return joined(causal_loader(records, length, method, **keys))


def test_the_bytes_of_a_document_add_up_to_its_size(tokenizer):
    sizes = [len(text.encode()) for text in TEXTS]
    assert list(map(sum, segments(counted(TEXTS, tokenizer), "target_bytes"))) == sizes
    transforms = [*COUNTING, {"kind": "sequence_layout", "layout": "zigzag", "shards": 2}]
    cut = counted(TEXTS, tokenizer | {"append_eos": False}, 4, "concat", transforms)
    assert cut["target_bytes"].sum() == sum(sizes)


def test_only_a_conversations_answers_count(tokenizer):
    template = "{% for m in messages %}{{ m.role }}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}"
    if "eos_id" in tokenizer:  # Only some tokenizers put a space after every control token.
        template = template.replace("{{ bos_token }}", "<unk>")
    answer = "The 猫" if "eos_id" not in tokenizer else "t 猫"
    batch = counted([chat("user", "Why?", "assistant", answer)], tokenizer | {"chat_template": template})
    assert batch["target_bytes"].sum() == len(answer.encode())
    assert not batch["target_bytes"][batch["loss_weights"] == 0].any()


def test_a_token_that_is_part_of_a_character_has_its_own_bytes():
    batch = counted(["a 🙂"], {"path": GPT_2, "bos_id": 50256}, 8)
    assert batch["target_bytes"].dtype == "int32"
    assert segments(batch, "target_bytes") == [[1, 5, 0, 0]]
    assert segments(counted(["a猫"], {"path": GPT_2}, 8), "target_bytes") == [[1, 1, 1, 0, 0]]


def test_an_id_beyond_the_tokenizer_has_no_bytes():
    batch = counted([[97, 300, 98]], {"path": "bytes"}, 4, vocab_size=301)
    assert segments(batch, "target_bytes") == [[0, 1, 0]]


@pytest.mark.parametrize("path", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_tokenizer_that_changes_text_is_refused(path):
    with pytest.raises(
        jpd.ConfigError, match=r"transforms\.1\.kind: count_bytes needs tokens that say their"
    ):
        counted(TEXTS, {"path": path}, allow=["normalized_bytes"])


def test_a_normaliser_is_refused_unless_it_only_joins_accents_and_is_allowed(tmp_path):
    with open(huggingface_hub.hf_hub_download(GPT_2, "tokenizer.json"), encoding="utf-8") as file:
        definition = json.load(file)

    def total(normalizer, **keys):
        (path := tmp_path / f"{normalizer}.json").write_text(
            json.dumps(definition | {"normalizer": {"type": normalizer}})
        )
        return counted(["Café"], {"path": path, "bos_id": 50256, "eos_id": 50256}, **keys)[
            "target_bytes"
        ].sum()

    with pytest.raises(jpd.ConfigError, match="makes .the tide"):
        total("Lowercase")
    with pytest.raises(jpd.ConfigError, match=r"allow: \[normalized_bytes\]"):
        total("NFC")
    assert total("NFC", allow=["normalized_bytes"]) == 5


@pytest.mark.parametrize(
    ("tokenizer_keys", "transforms", "message"),
    [
        (None, COUNTING, "needs the run's tokenizer"),
        ({"path": "bytes"}, COUNTING[::-1], "Put next_token first"),
        ({"path": "bytes"}, [{"kind": "mask_tokens"}, COUNTING[1]], "not masked ones"),
    ],
)
def test_what_it_lacks_is_named(tokenizer_keys, transforms, message):
    with pytest.raises(jpd.ConfigError, match=message):
        counted([[1, 2, 3]], tokenizer_keys, transforms=transforms)
