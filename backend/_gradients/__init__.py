"""Differentiates a recorded graph, through its branches and loops.

`recording.py` notes what autograd would see while the graph is recorded. `sweep.py` then goes through the
nodes in reverse, with `formulas.py` for an operator and `regions.py` for a branch or a loop. `residuals.py`
decides what forward keeps for backward, and `joint.py` drives them all.
"""
