"""Patches to symbolic numbers and to the shape functions of fake tensors."""
