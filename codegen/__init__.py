"""Schedules planned programs as loop IR, prints that as C++ or Triton, and builds and caches the result."""
