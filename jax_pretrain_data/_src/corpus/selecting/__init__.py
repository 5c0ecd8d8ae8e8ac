"""The keys `sample`, `where`, `lengths` and `exclude`."""
