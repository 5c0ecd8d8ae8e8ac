"""Files of records whose tokens say which record they are."""

import json

import pyarrow
import pyarrow.parquet

import jax_pretrain_data as jpd
from tests.support import causal_loader, write_corpus


def write(folder, form, files, row_group_size=5):
    """`files` has each one's records. Returns the source's keys."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, records in enumerate(files):
        if form == "json":
            (folder / f"{number}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
        elif form == "arrow":
            table = records if isinstance(records, pyarrow.Table) else pyarrow.Table.from_pylist(records)
            pyarrow.parquet.write_table(table, folder / f"{number}.parquet", row_group_size=row_group_size)
        else:
            write_corpus(folder / str(number), [one["input_ids"] for one in records])
    return {"format": form, "path": str(folder)}


def scored(count, first=0):
    """Record n has from 2 to 8 tokens, all of which are n + 1."""
    return [
        {"input_ids": [n + 1] * (2 + n % 7), "score": n % 5, "meta": {"lang": ["en", "no", "fr"][n % 3]}}
        for n in range(first, first + count)
    ]


def one_epoch(source, method="none", **keys):
    packing = method and {"method": method, "length": 8}
    keys = {"batch_size": 16, "epochs": 1, "shuffle": False, "packing": packing, "threads": 0} | keys
    return jpd.Loader(sources={"a": source}, **keys)


def causal(source, *arguments, **keys):
    return causal_loader({"a": source}, *arguments, **keys)


def kept(source, **keys):
    """The numbers in their files of the records that an epoch holds."""
    loader = one_epoch(source, **keys)
    return [span.record for step in range(len(loader)) for row in loader.trace(step) for span in row]
