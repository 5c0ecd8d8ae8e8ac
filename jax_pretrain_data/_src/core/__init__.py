"""What every other package builds on: errors, options, the spec, counting, randomness and compiling."""
