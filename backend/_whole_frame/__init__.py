"""Under `torch.compile`, compiles a function that decides on data as one graph, with export's tracer.

`takeover.py` gets the frame from Dynamo, and `tracing.py` traces it. `reads.py` notes what the program reads,
`paths.py` finds where that is kept, and `guards.py` writes the function that checks it before each call.
`rebuilding.py` makes the result and repeats the writes to Python's objects. `calling.py` runs the graphs.
"""
