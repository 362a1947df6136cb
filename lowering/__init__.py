"""The tensor IR, the rules that build it from ATen graphs, and the passes that optimise it."""
