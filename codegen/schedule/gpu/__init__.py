"""Schedules a program for a GPU: tiles, masks, launches, and when the host reads sizes from the device."""

from latebind.codegen.schedule.gpu.host import schedule

__all__ = ["schedule"]
