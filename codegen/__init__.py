"""Prints optimised programs as kernels and host code, and builds and caches the result."""
