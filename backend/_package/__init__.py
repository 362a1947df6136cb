"""Packages: one file that holds a model as native code, and runs without Python."""
