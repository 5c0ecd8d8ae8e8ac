"""`format: lmdb`. `source.py` finds each record's bytes in a file, and `values.py` decodes them."""
