"""Random programs in eager, the IR interpreter, CPU code and Triton's interpreter. See docs/testing.md."""
