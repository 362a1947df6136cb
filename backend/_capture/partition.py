"""Splits the joint graph into forward and backward."""

from functorch.compile import default_partition as partition

__all__ = ["partition"]
