"""The benchmark page's chart."""

import html
import math

from benchmarks import tables

_LABELS, _WIDTH, _MARGIN, _ROW = 560, 1000, 60, 40  # pixels
_FASTER, _SLOWER = "#4a86e8", "#e69138"


def chart(tasks: list[tables.Result]) -> str:
    """An SVG with a bar for each task: our rate over the strongest peer's, on a logarithmic scale."""
    peers = [tables.strongest_peer(task) for task in tasks]
    ratios = [tables.ratio(task, peer) for task, peer in zip(tasks, peers, strict=True)]
    low, high = min([0.5, *ratios]), max([10, *ratios])
    bottom = _ROW * (len(tasks) + 1)

    def x(ratio: float) -> int:
        return round(_LABELS + (_WIDTH - _LABELS - _MARGIN) * math.log(ratio / low) / math.log(high / low))

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 24}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_LABELS}" y="20">Our rate over that of the strongest peer</text>',
    ]
    for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100):
        if low <= tick <= high:
            parts.append(f'<path d="M{x(tick)} 32V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"/>')
            parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>')
    for number, (task, peer, ratio) in enumerate(zip(tasks, peers, ratios, strict=True)):
        y, (left, right) = _ROW * (number + 1), sorted([x(1), x(ratio)])
        label, colour = f'x="{_LABELS - 10}" text-anchor="end"', _FASTER if ratio >= 1 else _SLOWER
        parts += [
            f'<text {label} y="{y + 12}">{html.escape(task["name"].replace("`", ""))}</text>',
            f'<text {label} y="{y + 27}" font-size="11" fill="#666">{html.escape(peer["name"])}</text>',
            f'<rect x="{left}" y="{y + 5}" width="{right - left}" height="18" fill="{colour}"/>',
            f'<text x="{right + 6}" y="{y + 19}">{tables.times(ratio)}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
