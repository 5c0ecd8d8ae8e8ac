"""Templates that never end, or would fill the memory."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import jax_pretrain_data as jpd
from jax_pretrain_data._src.text.records import encode_records
from tests.text.support import PLAIN, byte_encoder, chat, encode, shown

EXCHANGE = chat("user", "Q", "assistant", "A")
FOREVER = "{% for i in range(99999) %}{% for j in range(99999) BODY{% endfor %}{% endfor %}"
RECURSION = "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"


def growing(step, start="'ab'", end=""):
    loop = f"{{% for i in range(100) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{end}"


def first_batch(folder, template):
    """With `bad_records: mask`, so that a fault that is blamed on the record raises nothing."""
    (folder / "chats.jsonl").write_text(json.dumps(EXCHANGE))
    with jpd.Loader(
        sources={"chats": jpd.sources.Json(path=folder / "chats.jsonl")},
        tokenizer=jpd.Tokenizer(path="bytes", chat_template=template + PLAIN),
        packing=jpd.Packing(method="none", length=64),
        batch_size=8,
        bad_records="mask",
    ) as loader:
        return next(iter(loader))


def assert_template_refused(template, match):
    with pytest.raises(jpd.ConfigError, match=f"^tokenizer.chat_template: .*({match})"):
        encode_records([EXCHANGE], byte_encoder(template + PLAIN))


ENDLESS = [
    FOREVER.replace("BODY", "%}"),
    FOREVER.replace("BODY", "if false %}"),
    FOREVER.replace("BODY", "%}{% continue %}"),
    FOREVER.replace("BODY", "%}{{ range(99999) | sum }}"),
    "{% set s = 'a' * 3000000 %}" + FOREVER.replace("BODY", "%}{{ s[1:] }}"),
    "{% set s = 'a' * 3000000 %}" + FOREVER.replace("BODY", "%}{% set t = s | upper %}"),
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
    RECURSION,
    "{% for m in messages recursive %}{{ loop(messages) }}{% endfor %}",
    "{% set r = range(99999) %}{% for i in r recursive %}{{ loop(r) if loop.depth < 3 }}{% endfor %}",
]
HUGE = [
    *(
        "{{ " + expression + " }}"
        for expression in [
            "'a' * 10 ** 12",
            "10 ** 12 * [1]",
            "'a' | center(10 ** 12)",
            "['a'] | map('center', 10 ** 12) | list",
            "range(99999) | map('center', 10 ** 6) | join",
            "'a'.ljust(10 ** 12)",
            "'a\nb' | indent(width=10 ** 12)",
            "[1] | tojson(indent=10 ** 12)",
            "[1] | batch(10 ** 12, 0) | list",
            "'%999999999999s' % 'a'",
            "'%*s' | format(10 ** 12, 'a')",
            "'{:>999999999999}'.format('a')",
            "'{:>{}}'.format('a', 10 ** 12)",
            "('a' * 10 ** 6).replace('a', 'b' * 10 ** 6)",
            "('a' * 10 ** 6) | replace('a', 'b' * 10 ** 6)",
            "('a' * 10 ** 6).join('b' * 10 ** 6)",
            "('a' * 10 ** 6) | join('b' * 10 ** 6)",
            "['a' * 10 ** 6] * 10 ** 5",
            "(['a' * 10 ** 6] * 10 ** 5) | select | join",
            "9 ** (9 ** 9)",
            "1 | round(10 ** 6, 'ceil')",
        ]
    ),
    "{% set s = 'a' * 10 ** 6 %}{% for i in range(99999) %}{{ s }}{% endfor %}",
    growing("ns.x + ns.x"),
    growing("ns.x ~ ns.x"),
    growing("ns.x + ns.x", start="[1]"),
    growing("[ns.x, ns.x]", end="{{ ns.x }}"),
    growing("[ns.x, ns.x]", end="{{ ns.x | string }}"),
    growing("[ns.x, ns.x]", end="{{ ns ~ ns.x }}"),
    growing("ns.x * ns.x", start="3"),
    "{{ 1 }}" + " " * 10**6,
]


@pytest.mark.parametrize("template", ENDLESS + HUGE, ids=lambda template: template[-60:].strip())
def test_an_endless_or_huge_template_is_refused_by_a_count(template, memory_cap):
    assert_template_refused(template, "the limit of [0-9,]+ (steps|levels|characters|bits)")


@pytest.mark.parametrize(
    "template",
    [
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% if true %}" * 120 + "{% endif %}" * 120,
        "{% if true %}" * 5000 + "{% endif %}" * 5000,
        "{% if false %}" + "{% elif false %}" * 7000 + "{% endif %}",
        "{{ 1" + " + 1" * 5000 + " }}",
        "{% for m in messages %}" * 25 + "{% endfor %}" * 25,
        "{% break %}",
    ],
    ids=range(7),
)
def test_a_template_that_python_cannot_compile_is_refused(template, memory_cap):
    assert_template_refused(template, "cannot be compiled")


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].__class__.__mro__",
        "messages[0].update(role='system')",
        "messages | attr('pop')()",
        "'{0.__class__.__mro__}'.format(messages)",
        "raise_exception.__globals__.keys()",
        "range(10 ** 12)",
    ],
)
def test_the_sandbox_holds(expression):
    assert_template_refused("{{ " + expression + " }}", "the sandbox refused")


def test_a_loader_refuses_the_template_and_masks_no_record(tmp_path):
    with pytest.raises(jpd.ConfigError, match="tokenizer.chat_template: .* steps .* Correct the template"):
        first_batch(tmp_path, ENDLESS[0])


def test_endless_recursion_is_refused_whatever_pythons_own_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    try:
        assert_template_refused(RECURSION, "limit of 128 levels")
    finally:
        sys.setrecursionlimit(before)


def test_each_rendering_has_its_own_count_in_any_thread():
    encoder = byte_encoder("{% for i in range(60000) %}{% endfor %}" + PLAIN)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: shown(EXCHANGE, encoder), range(8)))) == 1
        pool.submit(assert_template_refused, ENDLESS[0], "steps").result()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'%d' % 10 ** 12", "1000000000000"),
        ("'{} of 99999999999'.format(10 ** 12)", "1000000000000 of 99999999999"),
        ("'-'.join(['a', 'b'] | map('upper'))", "A-B"),
        ("'a' | center(3) ~ '=' * 2", " a =="),
    ],
)
def test_a_small_result_of_what_could_be_huge_is_rendered(expression, expected):
    assert shown(EXCHANGE, byte_encoder("{{ " + expression + " }}" + PLAIN)).startswith(expected)


def test_the_limits_grow_with_the_conversation():
    all_pairs = "{% for m in messages %}{% for n in messages %}{% endfor %}{% endfor %}"
    encode(chat(*["user", "Q", "assistant", "A"] * 400), byte_encoder(all_pairs + PLAIN))
    long = chat("user", "Q " * 3_000_000, "assistant", "A")
    labels = encode(long, byte_encoder(PLAIN.replace("m.content", "m.content + ''"))).labels
    assert labels[labels != -100].tolist() == [*b"A", 256]
