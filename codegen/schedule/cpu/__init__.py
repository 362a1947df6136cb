"""Schedules a program for the CPU: threads, vectors, tiles of columns, kept rows and prefetches."""

from latebind.codegen.schedule.cpu.host import schedule

__all__ = ["schedule"]
