"""Patches for jagged nested tensors."""
