"""What a model reads besides its arguments and its state: clocks and Python's generators."""
