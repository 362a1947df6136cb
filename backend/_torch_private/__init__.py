"""Every use of a private PyTorch name, one hook or helper a file."""

from latebind._torch_private.allocation import empty_strided_cpu

__all__ = ["empty_strided_cpu"]
