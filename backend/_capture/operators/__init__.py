"""The `latebind::` operators, each with an eager kernel, a shape function and a gradient."""
