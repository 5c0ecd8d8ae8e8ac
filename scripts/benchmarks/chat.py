"""2,000 conversations of 8 exchanges become tokens and labels, under SmolLM2's tokenizer and a ChatML
template with `generation` marks. Each message is 200 characters of English or code, and none comes twice.
They have no tools or reasoning, for which we render a conversation a second time.

Ours is timed as making a `Loader` with an empty cache: it checks every record, and writes ids and labels to
disk. transformers' `apply_chat_template` gets batches of 1,000, and returns ids and masks, which each run
checks against ours. The limit only parses, renders and encodes, and finds no labels. Every side reads the
file and loads the tokenizer from a folder each time. All encode on every core, so rates are for each second
of processor time.

transformers requires `tokenizers` 0.x. So we run twice: on that very build, and on the newest.
"""

import functools
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
import jinja2
import tokenizers

import jax_pretrain_data as jpd
from benchmarks import texts, venvs
from benchmarks.corpora import written
from benchmarks.harness import call
from benchmarks.tasks import Figure, Rate, Size, Task
from benchmarks.timing import cpu_seconds, repeated

CONVERSATIONS, MESSAGES, CHARACTERS = 2000, 16, 200
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CHECKED = 40  # conversations


def tasks(data: Path, size: Size) -> list[Task]:
    count = size.of(CONVERSATIONS)
    path = str(written(data / "text", lambda folder: _write(folder, count)) / "chat.jsonl")
    tokenizer = str(written(data / "tokenizer", _download))
    arguments = {"path": path, "tokenizer": tokenizer, "template": TEMPLATE, "amount": count}

    def task(name: str, package: Path | None, target: float) -> Task:
        gives = "ids and masks, as lists"
        return Task(
            f"Tokenising conversations, {name}",
            "records/CPU-second",
            Rate("chat.our_rate", arguments, package=package, gives="checked ids and labels, on disk"),
            [
                Rate(
                    "transformers_peer.rate",
                    arguments,
                    "transformers",
                    "transformers",
                    target=target,
                    gives=gives,
                )
            ],
            [Rate("chat.plain_rate", arguments, "Limit: one rendering and one encoding", package=package)],
            check=functools.partial(_check, path, tokenizer),
            headline=True,
            tokenises=True,
        )

    return [
        task("on equal `tokenizers`", venvs.with_tokenizers_of("transformers", data), 2.5),
        task("on each side's newest `tokenizers`", None, 5),
    ]


def figures(data: Path, size: Size) -> Iterator[Figure]:
    yield from ()


def our_rate(seconds: float, path: str, tokenizer: str, template: str, amount: int) -> float:
    def tokenise() -> float:
        _loader(path, tokenizer, template, tempfile.mkdtemp(dir=caches))
        return amount

    with tempfile.TemporaryDirectory() as caches:
        return repeated(tokenise, seconds, cpu_seconds)


def plain_rate(seconds: float, path: str, tokenizer: str, template: str, amount: int) -> float:
    def tokenise() -> float:
        loaded = tokenizers.Tokenizer.from_file(f"{tokenizer}/tokenizer.json")
        encode = loaded.compile().encode_batch if hasattr(loaded, "compile") else loaded.encode_batch_fast
        render = jinja2.Template(unmarked).render
        with open(path, encoding="utf-8") as lines:
            while batch := [render(json.loads(line)) for line in itertools.islice(lines, 1000)]:
                encode(batch, add_special_tokens=False)
        return amount

    unmarked = template.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    return repeated(tokenise, seconds, cpu_seconds)


def _loader(path: str, tokenizer: str, template: str, cache_dir: str) -> jpd.Loader:
    return jpd.Loader(
        sources={"chat": {"format": "json", "path": path}},
        tokenizer={"path": tokenizer, "chat_template": template},
        packing={"method": "none", "length": 8192},
        transforms=[{"kind": "next_token"}],
        batch_size=_CHECKED,
        shuffle=False,
        epochs=1,
        cache_dir=cache_dir,
    )


def _check(path: str, tokenizer: str) -> None:
    arguments = {"path": path, "tokenizer": tokenizer, "template": TEMPLATE, "count": _CHECKED}
    theirs = call("transformers_peer.first_records", venv="transformers", **arguments)
    with tempfile.TemporaryDirectory() as cache:
        batch = _loader(path, tokenizer, TEMPLATE, cache).batch(0)
    for row, (ids, mask) in enumerate(theirs):
        ours = (batch[name][row][batch["segment_ids"][row] > 0] for name in ("input_ids", "loss_weights"))
        if [field.tolist() for field in ours] != [ids, [*mask[1:], 0]]:
            raise RuntimeError(f"transformers does not give our ids and labels for record {row} of {path}.")


def _download(folder: Path) -> None:
    for name in ("tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download(TOKENIZER, name, local_dir=folder)


def _write(folder: Path, count: int) -> None:
    (contents,) = texts.documents(count * MESSAGES * CHARACTERS, (CHARACTERS,))
    roles = itertools.cycle(["user", "assistant"])
    messages = ({"role": role, "content": text} for role, text in zip(roles, contents, strict=False))
    with open(folder / "chat.jsonl", "w", encoding="utf-8") as file:
        for _ in range(count):
            record = {"messages": list(itertools.islice(messages, MESSAGES))}
            print(json.dumps(record, ensure_ascii=False), file=file)
