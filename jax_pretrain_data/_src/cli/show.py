"""`show`: what the model saw at one step, decoded."""

import argparse
import base64
import dataclasses
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from jax_pretrain_data._src import transforms
from jax_pretrain_data._src.cli.output import render_page
from jax_pretrain_data._src.core.errors import ConfigError, import_extra, printable
from jax_pretrain_data._src.core.spec import ALWAYS_PRESENT, Batch, Spec
from jax_pretrain_data._src.image.patches import reassembled
from jax_pretrain_data._src.loader.graph import Graph
from jax_pretrain_data._src.loader.placement import Placement
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.loader.settings import Settings
from jax_pretrain_data._src.packing.rows import Span
from jax_pretrain_data._src.text.tokenizers.encoder import Encoder

# These only reorder, rename or rescale what a row holds, which would hide it from a reader.
_LEFT_OUT = (transforms.SequenceLayout, transforms.Convention, transforms.NormalizeImage)
_LABELS = ("class_ids", "next_sentence_labels", "dataset_ids")  # of any size
_SIDES = ("rejected", "chosen")  # by the parity of the segment's number
_MOST_VALUES = 16  # in any other field that is shown as numbers


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    step, rows, with_images = arguments.step, arguments.rows, bool(arguments.html)
    kept = [transform for transform in settings.transforms if not isinstance(transform, _LEFT_OUT)]
    opened = Run(dataclasses.replace(settings, transforms=tuple(kept)))
    graph = Graph(opened, Placement())
    try:
        trace = opened.trace(step)
    except IndexError as error:
        raise ConfigError(f"--step: {error}") from None
    batch, spec = graph.batch(step), graph.at(step).spec
    count = settings.image_tokens.count if settings.image_tokens else 0
    decoder = _Decoder(opened.context.encoder, placeholders=count, causal=spec.objective == "causal")
    # Rows are numbered across accumulation steps, so that axis goes.
    batch = {
        name: batch[name].reshape(len(trace), *spec.shape(name))
        for name, field in spec.fields.items()
        if not field.per_micro_batch
    }
    shown, labels = [], [name for name in batch if _is_label(name, spec)]
    for number, spans in enumerate(trace[: rows or None]):
        row = {name: field[number] for name, field in batch.items()}
        shown.append(_describe(number, row, spans, decoder, labels))
        if with_images:
            shown[-1] |= _pictures(row, spec)
    return {"step": step, "batch_size": len(trace), "rows": shown}


def _pictures(row: Batch, spec: Spec) -> dict[str, Any]:
    """The row's image, or one for each slot in use."""
    if (name := next((name for name in ("images", "patch_positions") if name in row), None)) is None:
        return {}

    def png(slot: Any) -> str:
        return _png(
            row[name][slot] if name == "images" else reassembled(row["patches"][slot], row[name][slot])
        )

    if "image" in spec.fields[name].axes:
        return {"pngs_base64": list(map(png, np.flatnonzero(row["image_mask"])))}
    return {"png_base64": png(...)}


def _is_label(name: str, spec: Spec) -> bool:
    if name in (*ALWAYS_PRESENT, "images", "pair_mask", "image_mask") or spec.token_axis(name) is not None:
        return False
    return (
        name in _LABELS or "segment" in spec.fields[name].axes or math.prod(spec.shape(name)) <= _MOST_VALUES
    )


@dataclasses.dataclass
class _Decoder:
    """Decodes a row's segments as *runs*: stretches of text that are all trained, or all not."""

    encoder: Encoder | None
    causal: bool  # whether a weight belongs to the next token, not to its own
    placeholders: int = 0  # for each image

    def text(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(ids) if self.encoder else "".join(f"{token} " for token in ids)

    def segments(self, row: Batch) -> Iterator[dict[str, Any]]:
        if "input_ids" not in row:
            return
        ids = np.atleast_2d(row["input_ids"])  # An image may have several captions.
        numbers = np.atleast_2d(row.get("segment_ids", np.ones_like(ids)))
        weighted = np.atleast_2d(row.get("loss_weights", np.zeros_like(ids))) > 0
        for line, number in ((i, n) for i in range(len(ids)) for n in np.unique(numbers[i]) if n):
            inside = numbers[line] == number
            trained = weighted[line, inside]
            if self.causal:
                trained = np.append(False, trained[:-1])
            targets = row["targets"][inside].tolist() if trained.any() and not self.causal else None
            tokens = ids[line, inside]
            if self.placeholders and "image_indices" in row and self.causal:  # One stands for them all.
                indices = row["image_indices"][inside]
                is_shown = (indices < 0) | (indices % self.placeholders == 0)
                tokens, trained = tokens[is_shown], trained[is_shown]
            yield {
                **({"side": f"pair {(number + 1) // 2}, {_SIDES[number % 2]}"} if "pair_mask" in row else {}),
                "tokens": int(inside.sum()),
                "runs": list(self._runs(tokens.tolist(), trained, targets)),
            }

    def _runs(
        self, ids: list[int], trained: np.ndarray, targets: list[int] | None
    ) -> Iterator[dict[str, Any]]:
        before, start = "", 0
        for is_trained, tokens in itertools.groupby(trained.tolist()):
            stop = start + len(list(tokens))
            # Decoding from the segment's start keeps the spaces that tokenizers put between tokens.
            whole = self.text(ids[:stop])
            text = whole[len(before) :] if whole.startswith(before) else self.text(ids[start:stop])
            run = {"text": text, "trained": is_trained}
            if targets and is_trained:
                run["target"] = self.text(targets[start:stop])
            yield run
            before, start = whole, stop


def _describe(
    number: int, row: Batch, spans: list[Span], decoder: _Decoder, labels: list[str]
) -> dict[str, Any]:
    values = {name: _as_json(row[name]) for name in labels}
    if "image_indices" in row and "image_mask" in row:
        values["images"] = int(row["image_mask"].sum())
    return {
        "row": number,
        "valid": bool(row["row_mask"]),
        "spans": [dataclasses.asdict(span) for span in spans],
        "segments": list(decoder.segments(row)),
        "padding": int((row["segment_ids"] == 0).sum()) if "segment_ids" in row else 0,
        "labels": values,
    }


def _as_json(values: np.ndarray) -> Any:
    """Floats have the digits of their own type, and what JSON has no number for is text.

    >>> _as_json(np.array([0.1, np.nan], np.float32))
    [0.1, 'nan']
    """
    if values.dtype.kind in "biu":
        return values.tolist()
    if values.ndim:
        return list(map(_as_json, values))
    return float(str(values)) if values.dtype.kind != "c" and np.isfinite(values) else str(values)


def _png(pixels: np.ndarray) -> str:
    stream = io.BytesIO()
    import_extra("PIL.Image", "image").fromarray(pixels).save(stream, "PNG")
    return base64.b64encode(stream.getvalue()).decode()


def _row_title(row: dict[str, Any]) -> str:
    if not row["valid"]:
        return f"Row {row['row']}: {'a masked bad record' if row['spans'] else 'filler'}"
    notes = [f"{row['padding']:,} tokens of padding"] if row["padding"] else []
    notes += [f"{name} {value}" for name, value in row["labels"].items()]
    return f"Row {row['row']}{': ' if notes else ''}{', '.join(notes)}"


def _segments_with_origins(row: dict[str, Any]) -> list[tuple[list[str], list[dict[str, Any]]]]:
    """Each segment's origins and runs. If spans and segments differ in number, the first gets all origins."""
    origins = [
        f"{span['source']}: {span['file']} record {span['record']:,}"
        + (f", tokens {span['start']:,} to {span['stop']:,}" if span["stop"] else "")
        for span in row["spans"]
    ]
    runs = [segment["runs"] for segment in row["segments"]] or [[]]
    if len(origins) == len(runs):
        sides = [f"{segment['side']}: " if "side" in segment else "" for segment in row["segments"]] or [""]
        return [([side + origin], own) for side, origin, own in zip(sides, origins, runs, strict=True)]
    return [([] if number else origins, own) for number, own in enumerate(runs)]


def show(result: dict[str, Any], console: Console) -> None:
    console.print(
        f"Step {result['step']:,}: {len(result['rows']):,} of {result['batch_size']:,} rows. "
        "⟦Trained⟧ tokens are in brackets, and each │ line is a segment."
    )
    for row in result["rows"]:
        console.print(Text(f"\n{printable(_row_title(row))}", style="bold"))
        for origins, runs in _segments_with_origins(row):
            for origin in origins:
                console.print(Text(printable(origin), style="cyan"), soft_wrap=True)
            line = Text("│ ")
            for run in runs:
                text = printable(run["text"] + (f" → {run['target']}" if "target" in run else ""))
                line.append(*((f"⟦{text}⟧", "green") if run["trained"] else (text,)))
            if runs:
                console.print(line, soft_wrap=True)


def render(result: dict[str, Any]) -> str:
    return render_page(
        "show.html", result | {"row_title": _row_title, "with_origins": _segments_with_origins}
    )
