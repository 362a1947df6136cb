"""Runs PyTorch's OpInfo samples through latebind, and compares results and gradients with eager's."""
