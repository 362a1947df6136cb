"""Scheduling: decides how each target runs a planned program, and writes that down as loop IR."""
