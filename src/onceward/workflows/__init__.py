"""Workflows: their definitions, their `Context` and their branches."""
