"""The `Engine`: wiring, and the operator's actions."""

from onceward.engine.engine import Engine

__all__ = ["Engine"]
