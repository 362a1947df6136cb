"""Every use of a private PyTorch name: helpers that only read here, and hooks in `patches/`."""

from latebind._torch_private.allocation import empty_strided_cpu

__all__ = ["empty_strided_cpu"]
