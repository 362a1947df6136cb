"""Turns Python's branches and loops on data into regions of a graph, for any `Tracer`.

`conversion.py` replaces a function by its rewritten form, which `source/` writes. That form calls `runtime/`
at each decision. `merge/` then traces every path and rejoins them, and `objects/` finds and undoes what each
path did to Python's objects.
"""
