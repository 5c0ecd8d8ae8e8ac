"""A small data set in each of TFDS's file formats."""

import io
import json
import shutil
import struct

import numpy as np
from PIL import Image

from tests.text.support import chat

FORMATS = ["array_record", "parquet", "tfrecord"]


def example(number):
    image = io.BytesIO()
    Image.new("RGB", (4, 4), number).save(image, "JPEG")
    return {
        "text": f"é{number}",
        "input_ids": list(range(number + 1)),
        "image": image.getvalue(),
        "label": number % 2,
        "grid": np.full((2, 2), number, np.float32),
        **chat("user", f"Q{number}", "assistant", "A"),
    }


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def frame(data):
    def checked(part):
        crc = crc32c(part)
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(data))) + checked(data)


def prepare(root):
    """For each format, a `data_dir` with one data set; and TFDS's own builder, to compare with."""
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordReader
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    kinds = tfds.features

    class Toy(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None  # TFDS would look for this file through a package that it does not install.

        def _info(self):
            features = {
                "text": kinds.Text(),
                "input_ids": kinds.Sequence(np.int32),
                "image": kinds.Image(encoding_format="jpeg"),
                "label": kinds.ClassLabel(names=["even", "odd"]),
                "grid": kinds.Tensor(shape=(2, 2), dtype=np.float32, encoding="zlib"),
                "messages": kinds.Sequence({"role": kinds.Text(), "content": kinds.Text()}),
            }
            return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples(range(12)),
                "test": self._generate_examples(range(12, 15)),
            }

        def _generate_examples(self, numbers):
            return ((number, example(number)) for number in numbers)

    for name in ("parquet", "array_record"):
        builder = Toy(data_dir=root / name, file_format=name)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
        )
    # Writing TFRecord needs TensorFlow, so the same examples are framed here.
    folder = shutil.copytree(root / "array_record", root / "tfrecord") / "toy" / "1.0.0"
    for path in list(folder.glob("*.array_record-*")):
        examples = ArrayRecordReader(str(path)).read_all()
        path.with_name(path.name.replace("array_record", "tfrecord")).write_bytes(
            b"".join(map(frame, examples))
        )
        path.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    del info["fileFormat"]
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return root, builder
