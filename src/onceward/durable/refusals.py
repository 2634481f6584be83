"""What a `@durable` function may not do, because a resume would silently repeat it."""

from __future__ import annotations

import re
import sys
import weakref
from typing import Any

from onceward.durable.crossing import unwrappable
from onceward.durable.function import FunctionRun
from onceward.durable.places import FUNCTION
from onceward.durable.wire import WireRequest, is_local, json_of
from onceward.errors import OncewardError
from onceward.records import Effect

DECLARED: set[str] = set()
"""The names of the functions that have been decorated with `@durable.tool`."""
LISTED: weakref.WeakKeyDictionary[Any, dict[str, Effect]] = weakref.WeakKeyDictionary()
"""For each MCP session, the effect of each tool that its server has listed."""
READS = ("GET", "HEAD", "OPTIONS")
_COUNTING = ("/count_tokens", "/input_tokens")
_MCP_METHODS = re.compile(
    r"$|initialize$|ping$|(server|notifications|tools|resources|prompts|logging|completion"
    r"|subscriptions|tasks)/"
)


def refuse(function: FunctionRun, error: OncewardError) -> BaseException:
    """The exception to raise. It is the function's outcome too, whoever catches it."""
    function.refusal = function.refusal or error
    return unwrappable(error)


def blocks_loop(caller: str, what: str, cure: str) -> OncewardError:
    return OncewardError(
        "durable.blocks_loop",
        f"{what} is sync, and {caller} is async, so it would block the event loop that has to "
        f"journal it. {cure}, or write {caller} as a plain `def`.",
    )


def is_mcp_name(offered: str, tool: str) -> bool:
    """Libraries put the server's name before a tool's."""
    return offered == tool or offered.endswith((f"_{tool}", f"-{tool}"))


def check_tools(function: FunctionRun, request: WireRequest) -> None:
    tools = request.tools
    unknown = [
        tool["name"]
        for tool in tools
        if tool["name"] not in DECLARED and tool["name"] not in function.allowed
        if is_local(tool) and not _has_no_code(tool)
        if not (len(tools) == 1 and tool["name"] == request.forced_tool)  # It holds the output.
        if not any(is_mcp_name(tool["name"], x) for known in [*LISTED.values()] for x in known)
    ]
    if unknown:
        error = OncewardError(
            "durable.undeclared_tool",
            f"{function.name} offers a model {', '.join(unknown)}, which a resume would run again. "
            f"Nothing was sent. Put @durable.tool directly above `def {unknown[0]}`, with "
            'effect="read" if it only looks, or call durable.tools(agent). If it runs no code of '
            f"its own, as with an output tool or another agent, "
            f"write @durable(allow={unknown!r}).",
        )
        raise refuse(function, error)


def _has_no_code(tool: dict[str, Any]) -> bool:
    """A handoff of OpenAI Agents, or an output tool of Pydantic AI, under its default name."""
    if tool["name"].startswith("transfer_to_"):
        return str(tool.get("description")).startswith("Handoff to the ")
    return bool(tool["name"] == "final_result" or tool["name"].startswith("final_result_"))


def allow_output(original: Any, request: Any, /, *args: Any, **fields: Any) -> None:
    """LangChain's `ModelRequest.__init__`. An output tool has the name of the user's class."""
    original(request, *args, **fields)
    if (function := FUNCTION.get()) and (wanted := request.response_format):
        strategy = sys.modules["langchain.agents.structured_output"].ToolStrategy
        strategy = wanted if isinstance(wanted, strategy) else strategy(wanted.schema)
        function.allowed |= {spec.name for spec in strategy.schema_specs}


def is_harmless(request: Any) -> bool:
    """Whether an HTTP client's request only reads, or is an MCP session's own."""
    if request.method in READS or request.url.path.endswith(_COUNTING):
        return True
    if request.method == "DELETE":
        return "mcp-session-id" in request.headers
    body = json_of(request)
    return "jsonrpc" in body and bool(_MCP_METHODS.match(str(body.get("method", ""))))


def check_write(function: FunctionRun, method: str, url: str) -> None:
    """`url` has no query and no password."""
    prefixes = tuple(item for item in function.allowed if "://" in item)
    if not url.startswith(prefixes):
        error = OncewardError(
            "durable.undeclared_write",
            f"{function.name} tried to {method} to {url} outside any tool, and every resume would "
            "send that again. It was not sent. Move it into a function with @durable.tool; that "
            "goes for a model provider whose protocol is not known, too. If it is safe to repeat, "
            f"write @durable(allow=[{url!r}]).",
        )
        raise refuse(function, error)
