import json
import shutil

import huggingface_hub
import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from tests.support import causal_loader, state_after
from tests.text.support import PLAIN, SMOLLM, byte_encoder, chat, encode, shown, write_llama_like

SPACE, SPACE_A, A, B, S, LESS, SLASH, MORE = range(3, 11)


def load(path, **keys):
    return load_tokenizer(jpd.Tokenizer(path=path, **keys))


def document(text, encoder):
    return encode({"text": text}, encoder).ids.tolist()


def test_a_document_gets_the_start_token_and_one_end_token_and_is_never_truncated(tmp_path):
    assert document("a a a", load(write_llama_like(tmp_path))) == [1, SPACE_A, SPACE_A, SPACE_A, 2]


def test_berts_pair_is_not_doubled():
    encoder = load("google-bert/bert-base-uncased")
    assert document("hello", encoder) == [101, 7592, 102]
    assert document("[SEP]", encoder) == [101, 1031, 19802, 1033, 102]
    assert (encoder.end_tokens, encoder.special_id("mask"), encoder.vocab_size) == ((101, 102), 103, 30522)


def test_bos_id_and_eos_id_replace_the_tokenizers_own(tmp_path):
    assert document("a", load(write_llama_like(tmp_path), bos_id=9, eos_id=8)) == [9, SPACE_A, 8]
    assert document("a", byte_encoder(bos_id=257)) == [257, 97, 256]


def test_a_typed_control_token_stays_text_even_if_the_model_knows_it(tmp_path):
    assert document("a</s>", load(write_llama_like(tmp_path))) == [1, SPACE_A, LESS, SLASH, S, MORE, 2]
    assert document("<eos>", byte_encoder()) == [*b"<eos>", 256]


def test_parsed_control_tokens_leave_one_start_and_one_end(tmp_path):
    encoder = load(write_llama_like(tmp_path), parse_special_tokens=True)
    assert document("<s>a</s>b</s>", encoder) == [1, A, 2, B, 2]
    assert document("a</s>b", encoder) == [1, SPACE_A, 2, B, 2]
    assert document("a<eos>", byte_encoder(parse_special_tokens=True)) == [97, 256]


def test_white_space_and_a_templates_own_end_double_no_token():
    encoder = byte_encoder(parse_special_tokens=True, bos_id=257)
    assert shown({"text": "\n<bos>a<eos>\n"}, encoder) == "«\n<bos>a<eos>\n»"
    assert shown({"prompt": "Q<eos>\n", "completion": "A<eos> \n"}, encoder) == "<bos>Q<eos>\n«A<eos> \n»"
    assert shown(chat("user", "Q", "assistant", "A<eos>\n"), encoder).endswith("assistant:«A<eos>»\n")
    assert shown(chat("user", "Q", "assistant", "A<mask>"), encoder).endswith("assistant:«A<mask><eos>»\n")


def test_text_after_a_templates_control_token_is_not_taken_for_the_start_of_a_text(tmp_path):
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    encoded = encode(
        chat("user", "a", "assistant", "b"), load(write_llama_like(tmp_path, chat_template=template))
    )
    assert encoded.ids.tolist() == [1, A, 2, 1, B, 2]
    assert encoded.labels.tolist() == [-100, -100, -100, -100, B, 2]


def test_an_end_token_is_asked_for_rather_than_guessed(tmp_path):
    write_llama_like(tmp_path, eos_token=None)
    (tmp_path / "config.json").write_text('{"eos_token_id": [1, 2]}')
    with pytest.raises(jpd.ConfigError, match="tokenizer.eos_id: .* does not say which token"):
        document("a", load(tmp_path))
    (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
    assert document("a", load(tmp_path / "tokenizer.json")) == [1, SPACE_A, 2]


def test_identity_covers_the_template_but_not_where_anything_is(tmp_path):
    first = write_llama_like(tmp_path / "first", chat_template=PLAIN)
    moved = write_llama_like(tmp_path / "moved")
    bare = load(moved).identity
    (tmp_path / "template.jinja").write_text(PLAIN)
    same = [load(moved, chat_template=PLAIN), load(moved, chat_template=str(tmp_path / "template.jinja"))]
    (moved / "chat_template.jinja").write_text(PLAIN)
    assert {encoder.identity for encoder in [*same, load(moved)]} == {load(first).identity}
    others = [
        load(first, chat_template=PLAIN + "!"),
        load(first, eos_id=1),
        load(first, parse_special_tokens=True),
    ]
    assert len({bare, load(first).identity, *(encoder.identity for encoder in others)}) == 5


def test_a_hub_tokenizer_that_was_used_once_loads_offline_and_from_a_copy(smollm, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load(SMOLLM).identity == smollm.identity
    snapshot = huggingface_hub.hf_hub_download(SMOLLM, "tokenizer.json").removesuffix("tokenizer.json")
    assert load(shutil.copytree(snapshot, tmp_path / "copy")).identity == smollm.identity
    with pytest.raises(jpd.ConfigError, match="tokenizer.path: .* the Hub did not give"):
        load("no/such-folder")


def test_a_named_template_for_tools_is_used_when_there_are_tools(tmp_path):
    with_tools = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + PLAIN
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": with_tools}]
    encoder = load(write_llama_like(tmp_path, chat_template=named))
    assert shown(chat("user", "a", "assistant", "b"), encoder).startswith("<s>")
    assert shown(chat("user", "a", "assistant", "b", tools=[{"name": "bb"}]), encoder).startswith("bb<s>")


@pytest.mark.parametrize(
    ("content", "keys", "match"),
    [
        (None, {}, "found no tokenizer.json"),
        ("\0binary", {}, "is not a JSON object"),
        (json.dumps({"vocab_size": 3}), {}, "has no 'model'"),
        (json.dumps({"model": {"type": "New"}}), {}, "is not a tokenizer"),
        ("{}", {"revision": "main"}, "tokenizer.revision: it is for a Hub name"),
        ("{}", {"chat_template": "chatml"}, "tokenizer.chat_template: 'chatml' is neither"),
    ],
)
def test_bad_settings_name_their_key(tmp_path, content, keys, match):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(jpd.ConfigError, match=match):
        document("a", load(tmp_path, **keys))


def test_a_character_that_was_made_a_special_token_stays_in_the_text(tmp_path):
    path = write_llama_like(tmp_path, pad_token="b") / "tokenizer.json"
    definition = json.loads(path.read_text())
    definition["added_tokens"].append(definition["added_tokens"][0] | {"id": B, "content": "b"})
    path.write_text(json.dumps(definition))
    assert (document("ab", load(path)), load(path).special_id("pad")) == ([1, SPACE_A, B, 2], B)


def test_every_named_token_reaches_the_template_and_the_identity(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ sep_token }}{% endfor %}"
    one, other = (
        load(write_llama_like(tmp_path / str(i), sep_token=token, chat_template=template))
        for i, token in enumerate(["<s>", "</s>"])
    )
    assert [encode(chat("user", "a", "assistant", "b"), each).ids[-1] for each in (one, other)] == [1, 2]
    assert one.identity != other.identity


def test_a_saved_tool_template_is_used_for_tools(tmp_path):
    (write_llama_like(tmp_path) / "additional_chat_templates").mkdir()
    (tmp_path / "chat_template.jinja").write_text(PLAIN)
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("<unk>" + PLAIN)
    firsts = [
        encode(chat("user", "a", "assistant", "b", tools=t), load(tmp_path)).ids[0]
        for t in ([], [{"name": "a"}])
    ]
    assert firsts == [1, 0]


@pytest.mark.parametrize("template", [[{"x": 1}], 5, ["a"]])
def test_a_malformed_list_of_templates_is_a_config_error(tmp_path, template):
    with pytest.raises(jpd.ConfigError, match="tokenizer.chat_template: that of"):
        _ = load(write_llama_like(tmp_path, chat_template=template)).identity


def test_a_token_that_only_the_settings_list_is_added(tmp_path):
    listed = {"2": {"content": "</s>", "special": True}, "11": {"content": "<turn>", "special": True}}
    template = "{% for m in messages %}{{ m.content }}<turn>{% endfor %}"
    bare = load(write_llama_like(tmp_path / "bare", chat_template=template))
    encoder = load(write_llama_like(tmp_path, added_tokens_decoder=listed, chat_template=template))
    assert encode(chat("user", "a", "assistant", "b"), encoder).ids.tolist() == [SPACE_A, 11, B, 11]
    assert (bare.vocab_size, encoder.vocab_size) == (11, 12)
    assert encoder.identity != bare.identity == encoder.former_identity


@pytest.mark.parametrize(
    "stored", [{"chat_template": PLAIN}, {"eos_token": "x", "chat_template": PLAIN}, PLAIN]
)
def test_a_template_is_taken_out_of_json(tmp_path, stored):
    (path := tmp_path / "chat_template.json").write_text(json.dumps(stored, indent=2))
    assert (
        byte_encoder(str(path)).identity == byte_encoder(path.read_text()).identity == byte_encoder().identity
    )


@pytest.mark.parametrize(
    "text", [json.dumps({"template": PLAIN}), "// mine\n" + json.dumps({"chat_template": PLAIN})]
)
def test_json_is_never_taken_for_a_template(tmp_path, text):
    (path := tmp_path / "chat_template.json").write_text(text)
    with pytest.raises(jpd.ConfigError, match="^tokenizer.chat_template: .*chat_template.json "):
        byte_encoder(str(path))


def test_a_processors_template_wins_with_images_and_else_stands_in(tmp_path):
    def first_token(folder, **keys):
        source = [chat("user", "a", "assistant", "b")]
        return causal_loader(source, 64, "none", tokenizer={"path": folder}, **keys).batch(0)["input_ids"][
            0, 0
        ]

    both, alone = (
        write_llama_like(tmp_path / "both", chat_template=PLAIN),
        write_llama_like(tmp_path / "alone"),
    )
    before = load(both).identity
    texts = {"source": ["a b"] * 8, "length": 8, "tokenizer": {"path": alone}}
    state = state_after(causal_loader(**texts), 1)
    for folder in (both, alone):
        (folder / "chat_template.json").write_text(json.dumps({"chat_template": "</s>" + PLAIN}))
    images = {
        "image_tokens": {"token": "<unk>", "count": 1},
        "packing": {"max_images": 1},
        "transforms": [{"kind": "next_token"}, {"kind": "decode_image", "size": 4}],
    }
    assert [first_token(both), first_token(both, **images), first_token(alone)] == [1, 2, 2]
    assert load(both).identity == before and "chat_template.json" in load(both).saved_files()
    iter(causal_loader(**texts)).set_state(state)  # Plain text has the same tokens.
