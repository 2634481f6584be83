"""Onceward alone, at a usual size and a larger one."""
