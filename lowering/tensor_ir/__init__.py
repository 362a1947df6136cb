"""The tensor IR: its operations, expressions and sizes, and what prints, verifies and interprets it."""
