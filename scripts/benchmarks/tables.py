"""The results of `peer_run` as Markdown, for the terminal and for the docs."""

from typing import Any

Result = dict[str, Any]

FIGURE_HEADER = "| Measure | Result |\n|---|--:|"


def number(value: float) -> str:
    """
    >>> [number(value) for value in (0.5624, 24.06, 99.98, 999.7, 190520)]
    ['0.562', '24.1', '100', '1,000', '190,520']
    """
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    if unit == "%" and 99 < value < 100:  # Such shares differ in their fourth digit.
        return f"{value:.3f}%"
    return number(value) + (unit if unit in ("x", "%", "") else f" {unit}")


def times(ratio: float) -> str:
    """A ratio of rates, which is not steady enough for more than two digits.

    >>> times(0.314), times(2.96), times(24.06), times(123.4)
    ('0.31x', '3.0x', '24x', '123x')
    """
    if ratio >= 10:
        return f"{ratio:.0f}x"
    return f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2f}x"


def strongest_peer(task: Result) -> Result:
    return max(task["peers"], key=lambda peer: peer["rate"])


def ratio(task: Result, other: Result) -> float:
    return task["ours"]["rate"] / other["rate"]


def gives(rate: Result) -> str:
    """
    >>> gives({"gives": "ids", "tokenizers": "0.23.3"})
    'ids, by `tokenizers` 0.23.3'
    """
    version = rate.get("tokenizers")
    return ", ".join(filter(None, [rate.get("gives"), version and f"by `tokenizers` {version}"]))


def set_up(section: Result) -> str:
    """The machine, and the versions in each venv."""
    lines = [f"Version {section['release']}, measured on {section['machine']}, with these venvs:", ""]
    for venv, versions in section["versions"].items():
        lines.append(f"- {venv}: " + ", ".join(f"{name} {version}" for name, version in versions.items()))
    return "\n".join(lines)


def task_table(task: Result, with_targets: bool = False) -> str:
    """Ours, then the peers from the strongest down, then the references."""
    lines = [f"| {task['name']} | {task['unit']} | Speed-up |", "|---|--:|--:|", _rate_row(task["ours"], "")]
    for other in [*sorted(task["peers"], key=lambda peer: -peer["rate"]), *task["references"]]:
        value = ratio(task, other)
        is_strongest = bool(task["peers"]) and other is strongest_peer(task)
        row = _rate_row(other, f"**{times(value)}**" if is_strongest else times(value))
        lines.append(row + (_verdict(value, at_least=other["target"]) if with_targets else ""))
    return "\n".join(lines)


def figure_row(figure: Result, with_targets: bool = False) -> str:
    verdict = _verdict(figure["value"], figure["at_least"], figure["at_most"]) if with_targets else ""
    return f"| {figure['name']} | {quantity(figure['value'], figure['unit'])} |{verdict}"


def _rate_row(rate: Result, speed_up: str) -> str:
    setting = ", ".join(f"{key}={value}" for key, value in rate["setting"].items())
    name = f"{rate['name']} ({setting})" if setting else rate["name"]
    spread = f"{number(min(rate['rounds']))}-{number(max(rate['rounds']))}"
    return f"| {name} | {number(rate['rate'])} ({spread}) | {speed_up} |"


def _verdict(value: float, at_least: float | None = None, at_most: float | None = None) -> str:
    if at_least is not None:
        target, met = f"at least {at_least:g}", value >= at_least
    elif at_most is not None:
        target, met = f"at most {at_most:g}", value <= at_most
    else:
        return ""
    return f" {target}: {'met' if met else 'MISSED'}"
