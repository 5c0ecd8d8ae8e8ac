"""The command line. `main.py` parses it, and each command is a module.

A command's `run` gives its result as JSON values. Its `show` prints those for people, and its `render`, if it
has one, makes a web page of them.
"""
