"""Records ATen calls on fake tensors as a functional graph with regions.

Control flow knows it only by `interface.py` and `interruptions.py`.
"""
