"""The `onceward` command. Its modules import the engine only inside their commands."""

from onceward.cli.app import main

__all__ = ["main"]
