"""The tables of `order/costs.py` as an artifact. Unlike the others, it is listed from the opened run."""

from collections.abc import Iterator

from jax_pretrain_data._src.derived import Artifact, Entry, Part
from jax_pretrain_data._src.loader.run import Run
from jax_pretrain_data._src.order.costs import SourceCosts, parts_holding

ROW_COSTS = "row costs"
_BYTES_READ_FOR_A_ROW = 1024  # about; it only sizes tasks


def row_costs(run: Run, name: str) -> Artifact:
    """A source's costs as far as the run draws. Of an endless last stage, they cover one epoch."""
    source, periods = run.names.index(name), run.schedule.periods_in_run()
    costs: dict[int, SourceCosts] = {
        length: stream.costs.by_source[source] for length, stream in run.streams.items() if stream.costs
    }

    def drawn() -> Iterator[tuple[int, range]]:
        for period, end in zip(
            periods, [*(later.step for later in periods[1:]), run.schedule.steps], strict=True
        ):
            if name in period.mixture.rule.shares and costs[period.length].has_table:
                first = int(period.mixture.before(period.position).draws[source])
                stop = first + len(costs[period.length].rows)
                if end is not None:
                    stop = int(period.mixture.before(period.position_of(end)).draws[source])
                yield from ((period.length, part) for part in parts_holding(range(first, stop)))

    def parts() -> list[Part]:
        return [
            Part((length, part), _BYTES_READ_FOR_A_ROW * len(part)) for length, part in dict.fromkeys(drawn())
        ]

    def entry(argument: tuple[int, range]) -> Entry:
        length, part = argument
        return costs[length].part_entry(part)

    return Artifact(ROW_COSTS, entry, parts)
