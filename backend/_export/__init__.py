"""`latebind.export`: from a model to an ExportedProgram, and from that to the graph that lowering takes.

`api.py` calls `tracing.py`, which drives the tracer and the control-flow converter. `flatten.py` goes back.
"""
