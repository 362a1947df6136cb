"""Runs the model in eager on the example, and compares the exported program with it."""
