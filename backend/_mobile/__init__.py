"""`to_executorch`: a `.pte` file, and the delegate library that runs it."""
