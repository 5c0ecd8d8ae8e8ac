"""Tables of text, divided by commas, semicolons or tabs."""

from jax_pretrain_data._src.formats.csv.source import Csv

__all__ = ["Csv"]
