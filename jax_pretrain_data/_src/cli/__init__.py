"""The command line. `arguments.py` parses it, and `main.py` runs the module that has the command's name.

A command's `run` takes the parsed arguments, after the `Settings` if it works on one config, and gives its
result as JSON values. Its `show` prints those for people, and its `render` makes the page of `--html`.
"""
