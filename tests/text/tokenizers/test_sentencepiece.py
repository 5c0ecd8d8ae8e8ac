"""SentencePiece models give that library's ids."""

import base64
import io
import json
import random
import sys

import huggingface_hub
import hypothesis
import pytest
import sentencepiece
from hypothesis import strategies

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from jax_pretrain_data._src.text.tokenizing import encode_long
from tests.image_support import mutated
from tests.support import ROOT, assert_same_batch, causal_loader, segments, state_after
from tests.text.support import PLAIN, chat, encode, shown

LINES = (ROOT / "LICENSE").read_text().splitlines()
AWKWARD = [
    "",
    " ",
    "  two  spaces\n\ttab",
    "ﬁne ① Ａ\0",
    "日本語 🙂",
    "</s> <s> <unk> <pad>",
    "<turn>x",
    "▁a",
]


def train(path, **options):
    options = {"vocab_size": 400, "minloglevel": 2, "num_threads": 1, **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(stored := io.BytesIO()), **options
    )
    path.write_bytes(stored.getvalue())
    return path


@pytest.fixture(scope="module")
def llama_like(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("model") / "tokenizer.model",
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=["<turn>"],
        control_symbols=["[MASK]"],
    )


@pytest.fixture(scope="module", params=["t5", "llama_like"])
def model(request, llama_like):
    path = (
        huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
        if request.param == "t5"
        else llama_like
    )
    return path, load_tokenizer(jpd.Tokenizer(path=path)), sentencepiece.SentencePieceProcessor(str(path))


@hypothesis.given(strategies.lists(strategies.text(), min_size=1))
@hypothesis.example(AWKWARD + LINES)
def test_ids_are_the_librarys(model, texts):
    _, encoder, library = model
    assert [ids.tolist() for ids in encoder.encode(texts)] == library.encode(texts)


def test_documents_end_in_the_models_end_token_and_start_as_asked(model, tmp_path):
    path, _, library = model
    (tmp_path / "a.txt").write_text("The first line.\nAnother </s> one.\n")
    for keys, before in (({}, []), ({"bos_id": 7}, [7])):
        source, tokenizer = jpd.sources.Text(path=tmp_path / "a.txt"), {"path": path, **keys}
        batch = causal_loader(source, 64, "none", tokenizer=tokenizer, shuffle=False, batch_size=2).batch(0)
        expected = library.encode(["The first line.", "Another </s> one."], add_eos=True)
        assert segments(batch) == [before + ids for ids in expected]


def test_a_long_text_has_the_ids_of_the_whole(model, limits):
    _, encoder, library = model
    limits(long_text=4096, text_chunk=2048)
    text = "\n".join(LINES)
    assert len(encode_long(text, encoder)[0]) > 2
    assert encode({"text": text}, encoder).ids.tolist() == library.encode(text, add_eos=True)


def test_control_tokens(llama_like):
    library = sentencepiece.SentencePieceProcessor(str(llama_like))
    encoder = load_tokenizer(jpd.Tokenizer(path=llama_like, parse_special_tokens=True))
    (ids,) = encoder.encode(["<s>a b</s><s>c"])
    assert ids.tolist() == [1, *library.encode("a b"), 2, 1, *library.encode("c")]
    assert encoder.decode([*ids, 999]) == "<s>a b</s><s>c<999>"
    roles = [encoder.special_id(role) for role in ("unk", "bos", "eos", "mask", "pad", "cls")]
    assert roles == [0, 1, 2, 3, None, None] and encoder.special_ids == {0, 1, 2, 3}


def test_conversations(llama_like):
    encoder = load_tokenizer(jpd.Tokenizer(path=llama_like, chat_template=PLAIN))
    record = chat("user", "Say </s>", "assistant", " No.")
    assert shown(record, encoder).startswith("<s>user:Say </s></s>\n<s>assistant:«")
    assert encode(record, encoder).ids.tolist().count(2) == 2


def test_the_identity_is_that_of_the_content(llama_like, tmp_path):
    (copy := tmp_path / "copy").write_bytes(llama_like.read_bytes())
    other = train(tmp_path / "other.model", vocab_size=200, eos_id=-1)
    first, second, third = (load_tokenizer(jpd.Tokenizer(path=path)) for path in (llama_like, copy, other))
    assert first.identity == second.identity != third.identity
    with pytest.raises(jpd.ConfigError, match="^tokenizer.eos_id: "):
        _ = third.document_ends


@pytest.fixture
def beside(llama_like, tmp_path):
    """The model's path in a folder with these settings."""

    def beside(added=None, **settings):
        (tmp_path / "tokenizer_config.json").write_text(
            json.dumps({"bos_token": "<s>", "eos_token": "</s>", **settings})
        )
        (tmp_path / "added_tokens.json").write_text(json.dumps(added or {}))
        (path := tmp_path / "tokenizer.model").write_bytes(llama_like.read_bytes())
        return path

    return beside


def listed(**tokens):
    return {
        "added_tokens_decoder": {
            str(id_): {"content": f"<{name}>", "special": True} for name, id_ in tokens.items()
        }
    }


@pytest.mark.parametrize(
    ("settings", "before", "after"),
    [
        ({"add_bos_token": True}, [1], [2]),
        ({"tokenizer_class": "LlamaTokenizer"}, [1], [2]),
        ({"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, [], [2]),
        ({"eos_token": {"content": "<end>"}} | listed(end=403), [], [403]),
    ],
)
def test_the_settings_beside_a_model_give_a_documents_ends(llama_like, beside, settings, before, after):
    ids = encode({"text": "a b"}, load_tokenizer(jpd.Tokenizer(path=beside(**settings)))).ids.tolist()
    assert ids == before + sentencepiece.SentencePieceProcessor(str(llama_like)).encode("a b") + after


@pytest.mark.parametrize("is_older_layout", [False, True])
def test_added_tokens_are_control_tokens_or_words(llama_like, beside, tmp_path, is_older_layout):
    library = sentencepiece.SentencePieceProcessor(str(llama_like))
    settings = listed(start=400, turn=library.piece_to_id("<turn>"))
    settings["added_tokens_decoder"]["401"] = {"content": "<think>", "special": False}
    if is_older_layout:
        added = {one["content"]: int(id_) for id_, one in settings["added_tokens_decoder"].items()}
        settings = {"added": added, "additional_special_tokens": ["<start>", "<turn>"]}
    path = beside(chat_template="{% for m in messages %}<start>{{ m.content }}<turn>{% endfor %}", **settings)
    encoder = load_tokenizer(jpd.Tokenizer(path=path))
    record = chat("user", "a <start> <turn> b", "assistant", "<think>c")
    ids = encode(record, encoder).ids.tolist()
    assert [token for token in ids if token in (4, 400, 401)] == [400, 4, 400, 401, 4]
    assert encoder.vocab_size == 402

    (copy := tmp_path / "copy").mkdir()
    for name, content in encoder.saved_files().items():
        (copy / name).write_bytes(content)
    assert load_tokenizer(jpd.Tokenizer(path=copy / "spiece.model")).identity == encoder.identity


def test_the_settings_say_what_space_follows_a_control_token(beside):
    def pieces(**settings):
        path = beside(**settings)
        (ids,) = load_tokenizer(jpd.Tokenizer(path=path, parse_special_tokens=True)).encode(["a</s>a</s> a"])
        return "".join(sentencepiece.SentencePieceProcessor(str(path)).id_to_piece(ids.tolist()))

    stripping = {"2": {"content": "</s>", "special": True, "rstrip": True}}
    assert pieces() == "▁a</s>▁a</s>▁▁a"
    assert pieces(legacy=False) == "▁a</s>a</s>▁a"
    assert pieces(added_tokens_decoder=stripping) == "▁a</s>▁a</s>▁a"


@pytest.mark.parametrize("settings", [listed(s=0), listed(far=2**30), {"added_tokens_decoder": {"x": 1}}])
def test_added_tokens_that_do_not_fit_are_refused(beside, settings):
    with pytest.raises(jpd.ConfigError, match="^tokenizer.path: the (settings|added tokens) beside"):
        load_tokenizer(jpd.Tokenizer(path=beside(**settings)))


@pytest.mark.parametrize("setting", [{"do_lower_case": True}, {"add_prefix_space": False}])
def test_a_setting_that_the_model_would_not_follow_is_refused(beside, setting):
    keys = {"sources": {"a": ["Tides"]}, "packing": {"method": "none", "length": 16}, "batch_size": 1}
    with pytest.raises(jpd.ConfigError, match=f"the settings beside .*{min(setting)}"):
        jpd.Loader(tokenizer={"path": str(beside(**setting))}, **keys).batch(0)


def test_a_state_resumes_beside_settings_unless_they_change_its_tokens(llama_like, beside):
    def loader(path, **keys):
        return causal_loader(LINES, 16, tokenizer={"path": path, **keys})

    path = beside(add_bos_token=True, legacy=False, chat_template=PLAIN, **listed(start=400))
    batches = iter(loader(path, bos_id=1))
    batches.set_state(state_after(loader(llama_like, bos_id=1), 2))
    assert_same_batch(next(batches), loader(llama_like, bos_id=1).batch(2))
    with pytest.raises(jpd.ConfigError, match="tokenizer: it differs"):
        iter(loader(path)).set_state(state_after(loader(llama_like), 2))


def test_a_cut_model_is_refused_wherever_it_ends(llama_like, tmp_path):
    whole = llama_like.read_bytes()
    for size in [*range(5000, 5040), *range(len(whole) - 40, len(whole))]:
        (tmp_path / "cut.model").write_bytes(whole[:size])
        with pytest.raises(jpd.ConfigError, match="^tokenizer.path: .*cut.model .* cut off or damaged"):
            load_tokenizer(jpd.Tokenizer(path=tmp_path / "cut.model"))


@pytest.mark.usefixtures("memory_cap")
def test_a_damaged_model_loads_or_is_a_config_error(llama_like, tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(200):
        (tmp_path / "a.model").write_bytes(mutated(llama_like.read_bytes(), rng))
        try:
            assert len(load_tokenizer(jpd.Tokenizer(path=tmp_path / "a.model")).encode(["a b"])[0])
        except jpd.ConfigError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"".join(b"%s %d\n" % (base64.b64encode(bytes([i])), i) for i in range(256)),
            "convert_tiktoken_to_fast",
        ),
        (b"IQ== 0\r\nIg== 1\r\n", "is a tiktoken file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
    ],
)
def test_other_files_of_that_name(tmp_path, content, message):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(jpd.ConfigError, match=f"^tokenizer.path: .*{message}"):
        load_tokenizer(jpd.Tokenizer(path=tmp_path / "tokenizer.model"))


def test_a_folder_is_not_searched_for_a_model(llama_like):
    with pytest.raises(jpd.ConfigError, match="found no tokenizer.json .* a SentencePiece model's file"):
        load_tokenizer(jpd.Tokenizer(path=llama_like.parent))


def test_the_extra_is_named(llama_like, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install '.\[sentencepiece\]'"):
        load_tokenizer(jpd.Tokenizer(path=llama_like))


def test_a_model_is_read_from_the_hub():
    downloaded = huggingface_hub.hf_hub_download("google-t5/t5-small", "spiece.model")
    paths = (downloaded, "hf://google-t5/t5-small/spiece.model")
    on_disk, on_hub = (load_tokenizer(jpd.Tokenizer(path=path)) for path in paths)
    assert on_hub.identity == on_disk.identity
    assert on_hub.encode(["Hello world"])[0].tolist() == [8774, 296]
