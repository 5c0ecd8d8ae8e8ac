"""One module or folder for each format. `format: some_name` is the class `SomeName` here."""

from jax_pretrain_data._src.formats.arrow.source import Arrow
from jax_pretrain_data._src.formats.bert_hdf5.source import BertHdf5
from jax_pretrain_data._src.formats.csv import Csv
from jax_pretrain_data._src.formats.image_folder import ImageFolder
from jax_pretrain_data._src.formats.image_text.source import ImageTextTsv
from jax_pretrain_data._src.formats.json import Json
from jax_pretrain_data._src.formats.lmdb.source import Lmdb
from jax_pretrain_data._src.formats.mds import Mds
from jax_pretrain_data._src.formats.megatron.blend import MegatronBlend
from jax_pretrain_data._src.formats.megatron.corpus import Megatron
from jax_pretrain_data._src.formats.megatron.retro import RetroChunks, RetroSamples
from jax_pretrain_data._src.formats.prepared.source import Prepared
from jax_pretrain_data._src.formats.text import Text
from jax_pretrain_data._src.formats.tf_example import TfExample
from jax_pretrain_data._src.formats.tfds import Tfds
from jax_pretrain_data._src.formats.tokens.source import Tokens
from jax_pretrain_data._src.formats.webdataset import Webdataset
from jax_pretrain_data._src.sources.source import Python

__all__ = [
    "Arrow",
    "BertHdf5",
    "Csv",
    "ImageFolder",
    "ImageTextTsv",
    "Json",
    "Lmdb",
    "Mds",
    "Megatron",
    "MegatronBlend",
    "Prepared",
    "Python",
    "RetroChunks",
    "RetroSamples",
    "Text",
    "TfExample",
    "Tfds",
    "Tokens",
    "Webdataset",
]

for _name in __all__:  # Subclasses inherit the name, and so resume the same states.
    globals()[_name].stored_name = _name
