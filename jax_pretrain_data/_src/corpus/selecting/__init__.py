"""Subsets of a source. `subset.py` is the way in; `filters.py` decides, and `table.py` stores the result."""
