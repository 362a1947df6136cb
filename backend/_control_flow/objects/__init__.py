"""Finds and undoes what traced code does to Python's objects."""
