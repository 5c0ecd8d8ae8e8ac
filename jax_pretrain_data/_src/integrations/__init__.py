"""Adapters to other frameworks and trainers. Each imports its framework only when it is used."""
