"""From a format's shards to records and documents, and the data that is derived from them."""
