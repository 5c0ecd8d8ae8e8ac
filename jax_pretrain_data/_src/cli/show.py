"""`show`: what the model saw at one step, decoded."""

import argparse
import base64
import dataclasses
import functools
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from jax_pretrain_data._src import transforms
from jax_pretrain_data._src.cli.output import counted, provenance, render_page
from jax_pretrain_data._src.core.errors import ConfigError, import_extra, prefixed, printable
from jax_pretrain_data._src.core.spec import ALWAYS_PRESENT, Batch, Spec
from jax_pretrain_data._src.image.patches import reassembled
from jax_pretrain_data._src.loader.find import next_rows_of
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
_BOUNDARY = "¦"  # between tokens
_MOST_VALUES = 16  # in any other field that is shown as numbers


def run(settings: Settings, arguments: argparse.Namespace) -> dict[str, Any]:
    kept = [transform for transform in settings.transforms if not isinstance(transform, _LEFT_OUT)]
    opened = Run(dataclasses.replace(settings, transforms=tuple(kept)))
    graph = Graph(opened, Placement())
    step, numbers = _choose_rows(opened, arguments)
    trace, batch, spec = opened.trace(step), graph.batch(step), graph.at(step).spec
    decoder = _Decoder(
        opened.context.encoder,
        causal=spec.objective == "causal",
        placeholders=settings.image_tokens.count if settings.image_tokens else 0,
        with_tokens=arguments.tokens or arguments.ids,
        with_ids=arguments.ids,
    )
    # Rows are numbered across accumulation steps, so that axis goes.
    batch = {
        name: batch[name].reshape(len(trace), *spec.shape(name))
        for name, field in spec.fields.items()
        if not field.per_micro_batch
    }
    shown, labels = [], [name for name in batch if _is_label(name, spec)]
    for number in numbers:
        row = {name: field[number] for name, field in batch.items()}
        shown.append(_describe(number, row, trace[number], decoder, labels))
        if arguments.html:
            shown[-1] |= _pictures(row, spec)
    chosen = {"source": arguments.source, "step": step, "batch_size": len(trace), "rows": shown}
    return provenance(arguments) | chosen


def _choose_rows(run: Run, arguments: argparse.Namespace) -> tuple[int, Sequence[int]]:
    """The step to show, and the numbers of its rows."""
    step, row, source = arguments.step, arguments.row, arguments.source
    try:
        batch_size = run.shape(step).rows
    except IndexError as error:
        raise ConfigError(f"--step: {error}") from None
    if row is not None:
        if source is not None or arguments.rows:
            raise ConfigError("--row: it names one row of the batch. Leave out --source and --rows.")
        if row >= batch_size:
            raise ConfigError(f"--row: got {row}, but step {step:,} has rows 0 to {batch_size - 1}.")
        return step, [row]
    numbers: Sequence[int] = range(batch_size)
    if source is not None:
        with prefixed("--"):
            step, numbers = next_rows_of(run, source, step)
    return step, numbers[: arguments.rows or None]


def _pictures(row: Batch, spec: Spec) -> dict[str, Any]:
    """The row's image, or one for each slot up to the last in use."""
    if (name := next((name for name in ("images", "patch_positions") if name in row), None)) is None:
        return {}

    def png(slot: Any) -> str:
        return _png(
            row[name][slot] if name == "images" else reassembled(row["patches"][slot], row[name][slot])
        )

    if "image" in spec.fields[name].axes:
        return {"pngs_base64": list(map(png, range(len(np.trim_zeros(row["image_mask"], "b")))))}
    return {"png_base64": png(...)}


def _is_label(name: str, spec: Spec) -> bool:
    if name in (*ALWAYS_PRESENT, "images", "pair_mask", "image_mask") or spec.token_axis(name) is not None:
        return False
    return (
        name in _LABELS or "segment" in spec.fields[name].axes or math.prod(spec.shape(name)) <= _MOST_VALUES
    )


@dataclasses.dataclass
class _Decoder:
    """Decodes a row's segments as *runs*: one image, or text that is all trained, or all not."""

    encoder: Encoder | None
    causal: bool  # whether a weight belongs to the next token, not to its own
    placeholders: int  # for each image
    with_tokens: bool
    with_ids: bool

    def text(self, ids: Sequence[int]) -> str:
        return self.encoder.decode(ids) if self.encoder else "".join(f"{token} " for token in ids)

    def token(self, token: int) -> str:
        """One token's text. Decoding it alone would lose its space, or its part of a character."""
        if not self.encoder:
            return "" if self.with_ids else str(token)
        spelling = self._spellings[token] if 0 <= token < len(self._spellings) else b""
        return spelling.decode(errors="backslashreplace") or self.text([token]) or f"<{token}>"

    @functools.cached_property
    def _spellings(self) -> list[bytes]:
        return self.encoder.spellings() if self.encoder else []

    def segments(self, row: Batch) -> Iterator[dict[str, Any]]:
        if "input_ids" not in row:
            return
        ids = np.atleast_2d(row["input_ids"])  # An image may have several captions.
        numbers = np.atleast_2d(row.get("segment_ids", np.ones_like(ids)))
        weighted = np.atleast_2d(row.get("loss_weights", np.zeros_like(ids))) > 0
        slots = np.full_like(ids, -1, np.int64)
        if self.placeholders and "image_indices" in row:
            slots[:] = row["image_indices"] // self.placeholders
        for line, number in ((i, n) for i in range(len(ids)) for n in np.unique(numbers[i]) if n):
            inside = numbers[line] == number
            trained = weighted[line, inside]
            if self.causal:
                trained = np.append(False, trained[:-1])
            targets = row["targets"][inside].tolist() if trained.any() and not self.causal else None
            yield {
                **({"side": f"pair {(number + 1) // 2}, {_SIDES[number % 2]}"} if "pair_mask" in row else {}),
                "tokens": int(inside.sum()),
                "runs": list(self._runs(ids[line, inside].tolist(), trained, slots[line, inside], targets)),
            }

    def _runs(
        self, ids: list[int], trained: np.ndarray, slots: np.ndarray, targets: list[int] | None
    ) -> Iterator[dict[str, Any]]:
        """`slots` has the image that each token stands for, or -1."""
        before, start = "", 0
        for (is_trained, slot), tokens in itertools.groupby(
            zip(trained.tolist(), slots.tolist(), strict=True)
        ):
            stop = start + len(list(tokens))
            # Decoding from the segment's start keeps the spaces that tokenizers put between tokens.
            whole = self.text(ids[:stop])
            text = whole[len(before) :] if whole.startswith(before) else self.text(ids[start:stop])
            run = {"text": text, "trained": is_trained, "length": stop - start}
            if slot >= 0:  # One placeholder's text stands for them all.
                run |= {"text": self.text(ids[start : start + 1]), "image": slot}
            if targets and is_trained:
                run["target"] = self.text(targets[start:stop])
            if self.with_tokens:
                run["tokens"] = list(map(self.token, ids[start:stop]))
            if self.with_ids:
                run["ids"] = ids[start:stop]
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
        why = "a bad record, masked" if row["spans"] else "filler, after the end of the data"
        return f"Row {row['row']}: {why}"
    notes = [f"{counted(row['padding'], 'token')} of padding"] if row["padding"] else []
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


def _heading(result: dict[str, Any]) -> str:
    shown, size = len(result["rows"]), counted(result["batch_size"], "row")
    of_source = f", from source {result['source']}" if result["source"] else ""
    return f"{'All' if shown == result['batch_size'] else f'{shown:,} of'} {size}{of_source}."


def _key(result: dict[str, Any], marked: str) -> str:
    """What the marks in the rows mean, given how trained tokens are `marked`."""
    runs = [run for row in result["rows"] for segment in row["segments"] for run in segment["runs"]]
    loss = f" Tokens {marked} have a loss." if any(run["trained"] for run in runs) else ""
    return loss + (" An arrow points to the target." if any("target" in run for run in runs) else "")


def _image_caption(run: dict[str, Any]) -> str:
    token = f" of id {run['ids'][0]}" if "ids" in run else ""
    return f"image {run['image']}: {counted(run['length'], 'token')}{token}"


def _run_text(run: dict[str, Any]) -> str:
    if "image" in run:
        return f"⟨{_image_caption(run)}⟩"
    text = _BOUNDARY.join(run.get("tokens", [run["text"]]))
    if "ids" in run:
        text = "".join(map("{}«{}»".format, run["tokens"], run["ids"]))
    return printable(text + (f" → {run['target']}" if "target" in run else ""))


def show(result: dict[str, Any], console: Console) -> None:
    console.print(printable(f"Step {result['step']:,}. {_heading(result)}{_key(result, 'in ⟦brackets⟧')}"))
    for row in result["rows"]:
        console.print(Text(f"\n{printable(_row_title(row))}", style="bold"))
        for origins, runs in _segments_with_origins(row):
            for origin in origins:
                console.print(Text(printable(origin), style="cyan"), soft_wrap=True)
            if runs:
                line = Text(_BOUNDARY if "tokens" in runs[0] and "ids" not in runs[0] else "").join(
                    Text(f"⟦{_run_text(run)}⟧", "green") if run["trained"] else Text(_run_text(run))
                    for run in runs
                )
                console.print(Text("│ ") + line, soft_wrap=True)


def render(result: dict[str, Any]) -> str:
    values = {"heading": _heading(result) + _key(result, "on green")}
    functions = {
        "row_title": _row_title,
        "with_origins": _segments_with_origins,
        "image_caption": _image_caption,
    }
    return render_page("show.html", result | values | functions)
