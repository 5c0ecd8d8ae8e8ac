"""Configs that are large, or that aliases make large."""

import json

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st

import jax_pretrain_data as jpd
from jax_pretrain_data._src.core.strict_yaml import parse_yaml
from jax_pretrain_data._src.loader.config import make_settings, read_keys


@pytest.fixture(params=["libyaml", "pyyaml"])
def either_parser(request, monkeypatch):
    if request.param == "pyyaml":
        monkeypatch.setattr(yaml, "__with_libyaml__", False)


def doubling(first, then, levels=40):
    """A list of values, each of which holds the one before it twice."""
    values = [f"&a0 {first}", *(f"&a{i + 1} {then.replace('@', f'*a{i}')}" for i in range(levels))]
    return f"[{', '.join(values)}]"


@pytest.mark.usefixtures("memory_cap", "either_parser")
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (doubling("[]", "[@, @]"), "aliases stand for more than 1,000,000 values"),
        (doubling("{a: 1}", "{<<: [@, @]}"), "aliases stand for more than 1,000,000 values"),
        (doubling("x" * 10_000, "[@, @]", 12), "longer than 16,777,216 characters"),
        (doubling("[]", "[@]", 200), "deeper than the limit of 100"),
        ("[" * 500, "deeper than the limit of 100"),
        ("&a [*a]", "an alias is inside the value it names"),
        ("1" + ":1" * 100_000, "not a valid int"),
    ],
    ids=range(7),
)
def test_a_short_text_that_stands_for_a_vast_value_is_refused(tmp_path, value, message):
    (tmp_path / "run.yaml").write_text("batch_size: 1\nsources: {a: {format: " + value + "}}")
    with pytest.raises(jpd.ConfigError, match=f"run.yaml: line 2: .*{message}"):
        jpd.Loader.from_config(tmp_path / "run.yaml")


def test_an_override_has_the_same_limit():
    with pytest.raises(jpd.ConfigError, match="seed: line 1: its aliases"):
        read_keys({}, [f"seed={doubling('[]', '[@, @]')}"])


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("innermost", ["", "1"])
def test_the_limit_on_depth_is_exact(innermost):
    text = "[" * 100 + innermost + "]" * 100
    assert parse_yaml(text) == json.loads(text)
    with pytest.raises(jpd.ConfigError, match="deeper than the limit of 100"):
        parse_yaml(f"[{text}]")


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("opening", ["[", "- ", "{a: "])
def test_nesting_that_would_overflow_the_stack_is_refused(opening):
    with pytest.raises(jpd.ConfigError, match="line 1: .*nest"):
        parse_yaml(opening * 500_000)


def test_the_limit_on_aliased_values_is_exact():
    text = f"- &one 1\n- &thousand {[1] * 999}\n" + "- *thousand\n" * 1000
    assert len(parse_yaml(text)) == 1002
    with pytest.raises(jpd.ConfigError, match="more than 1,000,000 values"):
        parse_yaml(text + "- *one")


def test_a_thousand_stages_of_two_hundred_sources(tmp_path):
    names = [f"s{number}" for number in range(200)]
    weights = ", ".join(f"{name}: {number}" for number, name in enumerate(names))
    lines = ["batch_size: 1", "sources:", *(f"  {name}: {{format: text, path: a}}" for name in names)]
    lines += ["stages:", f"- {{step: 0, weights: &first {{{weights}}}}}"]
    lines += [f"- {{step: {step}, weights: {{<<: *first, s0: {step}}}}}" for step in range(1, 1000)]
    (tmp_path / "run.yaml").write_text("\n".join(lines))
    last = make_settings(read_keys(tmp_path / "run.yaml")).stages[-1]
    assert last.weights == dict(zip(names, [999, *range(1, 200)], strict=True))


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[&a {x: 1}, &b {x: 2, y: 2}, {z: 3, y: 3, <<: [*a, *b]}]", {"x": 1, "y": 3, "z": 3}),
        ("[&a 1, {*a : *a, '<<': 2, ~: 3}]", {"1": 1, "<<": 2, "~": 3}),
        ("[1, '1', [1, '1', !!str 1, !!float 1, 1e0]]", [1, "1", "1", 1.0, 1]),
        ("[{path:[a], seed:, b: 1}]", {"path": ["a"], "seed": None, "b": 1}),
        ('["\\ud83d"]', "\ud83d"),
    ],
    ids=range(5),
)
def test_values(text, expected):
    assert repr(parse_yaml(text)[-1]) == repr(expected)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: &a {}\nb:\n  <<: *a\n  <<: *a", "line 4: duplicate key '<<', first on line 3"),
        ("a: 1\n'a': 2", "line 2: duplicate key 'a'"),
        ("a: 1\r\nb: [1,", "line 2: this is not valid YAML"),
        ("a: 1\nb:\t2", "line 2: .*not tabs"),
        ("a: 1\n---\nb: 2", "line 2: .*found another document"),
        ("a: &x 1\nb: &x 2", "line 2: .*duplicate anchor 'x'"),
        ("a: 1\nb: *x", "line 2: .*undefined alias 'x'"),
        ("a: 1\n[b]: 2", "line 2: .*stands as a key"),
        ("a: 1\n<<: [1]", "line 2: .*takes a mapping"),
        ("a: \x07", "not valid YAML"),
        ("a: &a\n  b: 1\n  c: *a", "line 3: an alias is inside"),
        ("a: 1\nb: !!set {c}", "line 2: .*cannot have the tag"),
        ("a: 1\n<<: {b: 1, b: 2}", "line 2: duplicate key 'b'"),
    ],
    ids=range(13),
)
def test_mistakes(text, message):
    with pytest.raises(jpd.ConfigError, match=message):
        parse_yaml(text)


WORDS = st.text("ab -:#'\"\né1", max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9).map(lambda x: round(x, 3)) | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
)


@hypothesis.given(VALUES, st.sampled_from([None, True, False]))
def test_what_pyyaml_or_json_writes_is_read_back(value, flow):
    twice = [value, value]  # PyYAML writes the second as an alias.
    assert (
        parse_yaml(yaml.safe_dump(twice, default_flow_style=flow)) == parse_yaml(json.dumps(twice)) == twice
    )
