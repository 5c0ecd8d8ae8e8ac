"""`format: arrow`. `source.py` picks the files, `tables.py` reads them, and `shard.py` makes their records.

Only `source.py` is imported with the package, since the others need pyarrow.
"""
