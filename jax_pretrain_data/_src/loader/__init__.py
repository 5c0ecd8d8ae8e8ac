"""From a config to batches: the settings, the run, its Grain graph, the iterator and its state."""
