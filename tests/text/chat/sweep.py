"""Conversations for real chat templates, and checks of their rows that know nothing of how they were made."""

import datetime
import functools
import itertools
import json
import re
from pathlib import Path

import jinja2
import jinja2.ext
import numpy as np

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.records import encode_records
from jax_pretrain_data._src.text.tokenizers.loading import load_tokenizer
from tests.wheels import wheel

CONTROL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|</?(?:s|assistant|user|system)>|<sop>"
    r"|\[gMASK\]|\[/?(?:INST|THINK|ARGS|[A-Z]+_[A-Z]+)\]"
)
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "WtoolsW", "parameters": PARAMETERS}}
]

# A letter a message: system, user, tool; an answer that is plain (a), has reasoning in a key (r) or in its
# text (i), or is blank (b); a call that is bare (c), has reasoning (d) or text (e), or is two calls (f).
# A capital has `weight: 0`.
ORDERS = [
    "".join(roles)
    for length in (1, 2, 3)
    for roles in itertools.product("suat", repeat=length)
    if "a" in roles
]
LONGER = [
    *("uaua", "suaua", "uAua", "uauA", "uAa", "uasua", "ur", "urur", "uiui", "ubua"),
    *("uc", "ucta", "sudtr", "udtrua", "uDtr", "udtR", "ueta", "uftta", "uctctauct", "ucua"),
]
LAYOUTS = ORDERS + LONGER


def templates():
    """The chat templates of TRL's wheel by name."""
    with wheel("trl", "1.20.0") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jinja"))
        return {Path(name).stem: archive.read(name).decode() for name in names}


def layouts_of(name):
    """A `_training` copy orders roles as its original does."""
    return LONGER if name.endswith("_training") else LAYOUTS


def conversation(layout):
    """Each text is a word such as W3reasonW, which names its message."""
    messages, calls = [], []
    for place, letter in enumerate(layout):
        kind = letter.lower()
        role = {"s": "system", "u": "user", "t": "tool"}.get(kind, "assistant")
        message = {"role": role, "content": "" if kind in "bcdf" else f"W{place}textW"}
        if kind in "rd":
            message["reasoning_content"] = f"W{place}reasonW"
        if kind == "i":
            message["content"] = f"<think>\nW{place}reasonW\n</think>\n\nW{place}textW"
        if kind in "cdef":
            calls = [f"call{place:02}{number:03}" for number in range(2 if kind == "f" else 1)]
            function = {"name": "tide", "arguments": {"port": f"W{place}argumentW"}}
            message["tool_calls"] = [{"id": one, "type": "function", "function": function} for one in calls]
        if kind == "t":
            message |= {"name": "tide", "tool_call_id": calls.pop(0) if calls else "call00000"}
        if letter.isupper():
            message["weight"] = 0
        messages.append(message)
    return {"messages": messages, "tools": TOOLS if set(layout.lower()) & set("cdef") else None}


class Vocabulary:
    """Bytes, and the control tokens that a template spells."""

    def __init__(self, folder, template, control=CONTROL):
        controls = list(dict.fromkeys(["<s>", "</s>", *control.findall(template)]))
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        model = {"vocab": {f"<0x{i:02X}>": i for i in range(256)}, "merges": [], "byte_fallback": True}
        definition = {
            "version": "1.0",
            "added_tokens": [{"id": i, "content": name, **flags} for i, name in enumerate(controls, 256)],
            "model": {"type": "BPE", **model},
        }
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(definition))
        (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        self.encoder = load_tokenizer(jpd.Tokenizer(path=folder, chat_template=template))
        self._pieces = [bytes([i]) for i in range(256)] + [name.encode() for name in controls]

    def rows(self, records):
        """Each record's text with «trained» runs marked, or why it is refused."""
        encoded = encode_records(records, self.encoder)
        assert encoded.findings.keys() <= {"dropped_content", "empty_prompt"}, encoded.findings
        stops = np.cumsum(encoded.lengths).tolist()
        return [
            encoded.bad.get(i) or self._row(encoded.ids[start:stop], encoded.labels[start:stop])
            for i, (start, stop) in enumerate(itertools.pairwise([0, *stops]))
        ]

    def _row(self, ids, labels):
        edges = np.flatnonzero(np.diff(labels != -100, prepend=False, append=False)).tolist()
        pieces = [self._pieces[token] for token in ids.tolist()] + [b""]
        for number, edge in enumerate(edges):
            pieces[edge] = ("»" if number % 2 else "«").encode() + pieces[edge]
        return b"".join(pieces).decode()


def trained(row):
    return re.findall("«(.*?)»", row, re.DOTALL)


def plain(row):
    return row.replace("«", "").replace("»", "")


def misplaced_words(layout, row):
    """Words of trained answers that are not trained, of other messages that are, and texts that are lost."""
    learnt, context = " ".join(trained(row)), re.sub("«.*?»", " ", row, flags=re.DOTALL)
    wrong = ["WtoolsW"] if "WtoolsW" in learnt else []
    for place, letter in enumerate(layout):
        is_trained = letter.islower() and letter not in "sut"
        for word in set(re.findall(rf"W{place}[a-z]+W", plain(row))):
            if (word in context or word not in learnt) if is_trained else word in learnt:
                wrong.append(word)
        if letter.lower() not in "bcdf" and f"W{place}textW" not in plain(row):
            wrong.append(f"lost W{place}textW")
    return wrong


_OWN_HEADER = re.compile(r"\s*(?:<[^<>]*>)?(?:<[^<>]*)?(?:assistant|model|chatbot)(?!_end)", re.IGNORECASE)
_OTHER_HEADER = re.compile(r"(?<!to=)user|system|observation|INST\]|TOOL_RESULTS|tool▁output", re.IGNORECASE)
_GLM_END = re.compile(r"<\|(?:user|system|observation)\|>\Z")


def trained_headers(row):
    runs = [_GLM_END.sub("", run).replace("</assistant>", "") for run in trained(row)]
    return [run for run in runs if _OWN_HEADER.match(run) or _OTHER_HEADER.search(run)]


class _Brackets(jinja2.ext.Extension):
    tags = frozenset({"generation"})

    def parse(self, parser):
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        first, last = (jinja2.nodes.Output([jinja2.nodes.TemplateData(bracket)]) for bracket in "«»")
        return [first, *body, last]


def reference(template):
    """Renders a layout as transformers does, with generation blocks «marked». It gives None for a refusal."""
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_Brackets, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **keys: json.dumps(value, **{"ensure_ascii": False, **keys})
    compiled = environment.from_string(template)

    @functools.cache
    def render(layout):
        record = conversation(layout)
        messages = [
            {"thinking": message["reasoning_content"], **message}
            if "reasoning_content" in message
            else message
            for message in record["messages"]
        ]
        variables = {"bos_token": "<s>", "eos_token": "</s>"}
        try:
            return compiled.render(
                variables,
                messages=messages,
                tools=record["tools"],
                add_generation_prompt=False,
                strftime_now=datetime.date(2024, 7, 26).strftime,
            )
        except (jinja2.TemplateError, TypeError):
            return None

    return render


# What a prompt may or may not fill in. Blocks leave out reasoning that a prompt without thinking would
# have skipped, and Phi's hold a second end token.
_OPEN_TO_TASTE = re.compile(
    r"\s*(?:</?think>|<\|channel>thought|<channel\|>|W\d+reasonW)\s*|(?<=<\|end\|>)\s*</s>\Z"
)


def trained_positions(row):
    """Without the white space after the end of a turn, which blocks hold and no model writes."""
    row = re.sub(rf"({CONTROL.pattern})(\s+)»", r"\1»\2", row.replace("«»", ""))
    positions, at = set(), 0
    for number, run in enumerate(re.split("[«»]", row)):
        if number % 2:
            positions.update(range(at, at + len(run)))
        at += len(run)
    return positions.difference(*(range(*found.span()) for found in _OPEN_TO_TASTE.finditer(plain(row))))


def differs_from_blocks(layout, row, marked):
    """Whether a row trains other text than `marked`, or None if they are not the same conversation's text."""
    if marked is None or plain(row) not in (plain(marked), _GLM_END.sub("", plain(marked))):
        return None
    ours = trained_positions(row)
    theirs = {at for at in trained_positions(marked) if at < len(plain(row))}
    return ours != theirs if layout.islower() else not ours < theirs
