"""Tracing PyTorch programs into ATen graphs without asking about sizes that depend on data."""
