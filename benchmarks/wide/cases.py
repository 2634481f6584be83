"""The list of cases. One process takes one of them at one size:

python -m benchmarks.wide.cases NAME SIZE URL
"""

import asyncio
import json
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

from benchmarks.wide import commands, conversations, files, library, over_mcp, sandboxed

STORES = {
    "sqlite": "SQLite",
    "postgres": "PostgreSQL",
    "mysql": "MariaDB",
    "file": "the file store",
    "memory": "the memory store",
}
ADAPTERS = {
    "anthropic": "anthropic:loopback",
    "openai": "openai:loopback",
    "openai-chat": "openai-chat:loopback",
    "pydantic-ai": "pydantic-ai:anthropic:claude-sonnet-4-6",
}


class Case(NamedTuple):
    measure: Callable
    size: int
    factor: int
    store: str


CASES = {}


def add(name, title, size, function, /, store="sqlite", factor=10, **options):
    CASES[name] = Case(partial(function, title=title, **options), size, factor, store)


add("steps/10B", "Steps of 10 B", 1000, library.steps, size=10)
add("steps/1KB", "Steps of 1 KB", 1000, library.steps)
add("steps/1MB", "Steps of 1 MB", 20, library.steps, size=10**6)
add("steps/once", "`once` steps", 1000, library.steps, kind="once")
add("steps/sync", "Sync steps", 1000, library.steps, kind="blocking")
add("steps/typed", "Steps that return a pydantic model", 1000, library.steps, kind="typed")
add("branches/nested", "Nested workflows, to the limit", 10, library.branches, flow="nested")
add("branches/map", "`map`, 1 KB an item", 10_000, library.branches, most_megabytes=500)
for (name, model), tools, stream in product(ADAPTERS.items(), (1, 50), (True, False)):
    mode = "streamed" if stream else "whole"
    title = f"Agents on `{name}:`, {tools} tool{'s' * (tools > 1)}, {mode}"
    options = {"model": model, "tools": tools, "stream": stream}
    add(f"adapters/{name}/{tools}/{mode}", title, 4, library.adapter, **options)
add("agents/turn", "An agent's nth turn", 10, library.late_turn, factor=100)
add("agents/crowd", "Concurrent agents over HTTP", 1000, library.crowd)
add("resume/edit", "Resume after an edit", 1000, library.revised, how="edit")
add("resume/dry-run", "Dry run after an edit", 1000, library.revised, how="dry-run")
add("resume/recheck", "Recheck with one file changed", 1000, library.revised, how="recheck")
for store, name in STORES.items():
    add(f"stores/{store}/steps", f"Steps on {name}", 300, library.steps, store)
    add(f"stores/{store}/map", f"`map` on {name}", 1000, library.branches, store)
add("cli/runs", "among that many runs", 500, commands.among_runs)
add("cli/large", "of a run of that many agents", 1000, commands.on_large_run)
add("cli/tree", "`run` over HTTP, live tree", 1000, commands.progress, terminal=True)
add("cli/lines", "`run` over HTTP, plain lines", 200, commands.progress, terminal=False)
for store, count in product(("sqlite", "postgres"), (1, 2, 4)):
    title = f"Runs of 10 steps, {count} worker{'s' * (count > 1)} on {STORES[store]}"
    add(f"workers/{store}/{count}", title, 200, commands.workers, store, count=count)
add("mcp/server/runs", "among that many runs", 200, over_mcp.among_runs)
add("mcp/server/large", "on a run of that many agents", 500, over_mcp.on_large_run)
add("mcp/client/1", "MCP toolset, 1 tool", 20, over_mcp.toolset, tools=1)
add("mcp/client/50", "MCP toolset, 50 tools", 20, over_mcp.toolset, tools=50)
add("scripts/agents", "A script of concurrent agents", 500, sandboxed.script, agents=True)
add("scripts/calls", "A script of calls in sequence", 100, sandboxed.script, agents=False)
add("mail/one", "mail to one agent", 100, conversations.mail, many=False)
add("mail/many", "mail to that many agents", 50, conversations.mail, many=True)
for store in ("sqlite", "postgres", "mysql"):
    add(f"names/{store}", f"a name on {STORES[store]}", 1000, conversations.names, store)
add("compaction/steady", "Compacting as it goes", 200, conversations.compaction, at_once=False)
add("compaction/once", "Compacting a whole session", 200, conversations.compaction, at_once=True)
add("workspace/tree", "among that many files", 500, files.on_tree)
add("workspace/file", "on a file of that many lines", 5000, files.on_file)
add("shell/plain", "with no sandbox", 10, files.shell, sandbox=False)
add("shell/bubblewrap", "under bubblewrap", 10, files.shell, sandbox=True)
add("worktrees/large", "a worktree of that many files", 500, files.large_worktree)
add("worktrees/many", "Concurrent worktrees: make, write, diff, remove", 4, files.many_worktrees)


async def main(name, size, url):
    timings = [
        timing._asdict() | {"megabytes": timing.megabytes or library.peak_megabytes()}
        async for timing in CASES[name].measure(url, int(size))
    ]
    print(json.dumps(timings))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
