"""The files that other people's libraries wrote, and what the tests of their formats share."""

import gzip
import json
import shutil

import jax_pretrain_data as jpd
from tests.formats.columns import damaged_copies
from tests.other_writers import FOLDER, as_json


def as_they_read(library):
    return json.loads((FOLDER / f"{library}.json").read_text())


def records(source):
    return [as_json(source[number]) for number in range(len(source))]


def copy_of(relative, folder):
    """A copy to change, with ArrayRecord files unpacked."""
    copy = shutil.copytree(FOLDER / relative, folder / relative)
    for packed in copy.glob("*.array_record.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        packed.unlink()
    return copy


def outcomes_of_damage(path, read, count=120):
    """What `read` gives for each damaged copy of a file that it does not refuse by naming a file there."""
    sound, outcomes = path.read_bytes(), []
    for copy in damaged_copies(sound, count):
        path.write_bytes(copy)
        try:
            outcomes.append(read())
        except (jpd.DataError, jpd.ConfigError) as error:
            assert str(path.parent) in str(error)
    path.write_bytes(sound)
    assert len(outcomes) < count
    return outcomes
