"""Ready-made sets of tools. Give one to an agent in `tools=[...]`, beside single tools."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onceward.agents.tools import Toolset as Toolset
    from onceward.toolsets.delegation import Delegation as Delegation
    from onceward.toolsets.mcp import MCP as MCP
    from onceward.toolsets.shell import Shell as Shell
    from onceward.toolsets.workflow import WorkflowTools as WorkflowTools
    from onceward.toolsets.workspace import Workspace as Workspace
    from onceward.toolsets.worktrees import Worktree as Worktree
    from onceward.toolsets.worktrees import worktree as worktree

# Loaded on first use, so that one toolset does not pay for another's imports.
_HOMES = {
    "Delegation": "onceward.toolsets.delegation",
    "MCP": "onceward.toolsets.mcp",
    "Shell": "onceward.toolsets.shell",
    "WorkflowTools": "onceward.toolsets.workflow",
    "Workspace": "onceward.toolsets.workspace",
    "Worktree": "onceward.toolsets.worktrees",
    "worktree": "onceward.toolsets.worktrees",
    "Toolset": "onceward.agents.tools",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onceward.toolsets' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
