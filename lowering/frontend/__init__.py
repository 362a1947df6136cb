"""From an ATen graph to the tensor IR: the walk that calls `rules/`, and what rules build with."""
