"""Reads a function's source, and rewrites each decision in it as a call of the runtime."""
