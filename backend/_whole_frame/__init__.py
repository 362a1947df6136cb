"""Under `torch.compile`, compiles a function that decides on data as one graph, with export's tracer.

`tracing.py` traces the frame that Dynamo has given up on. `reads.py` notes what the program reads, `paths.py`
finds where that is kept, and `guards.py` writes the function that checks it before each call. `rebuilding.py`
makes the result and repeats the writes to Python's objects. `calling.py` runs the compiled graphs.
"""
