"""Changes to PyTorch's own functions. Each goes through `gate.py`."""
