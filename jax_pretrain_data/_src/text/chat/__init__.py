"""Renders conversations with a chat template, and finds the text that is trained. Start at `rendering`."""
