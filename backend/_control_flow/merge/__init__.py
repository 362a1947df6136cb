"""Traces each path of a branch or a loop from one state, and rejoins them."""
