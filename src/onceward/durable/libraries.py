"""`durable.tools`: finds the functions behind another library's tools, and makes each a step."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any, TypeVar

from onceward.durable.tool_steps import as_tool, is_tool
from onceward.errors import OncewardError

A = TypeVar("A")


def declare_all(agent: A, options: dict[str, Any]) -> A:
    """A tool with no function to be found stays undeclared, so offering it is refused."""
    if _is(agent, "pydantic_ai.agent", "AbstractAgent"):
        _pydantic_ai(agent, options)
    elif _is(agent, "agents", "Agent"):
        _openai_agents(agent, options, set())
    elif _is(agent, "langgraph.pregel", "Pregel"):
        _langgraph(agent, options)
    else:
        raise OncewardError(
            "durable.unknown_agent",
            "durable.tools takes an agent of Pydantic AI, OpenAI Agents or LangChain, or a "
            f"compiled LangGraph graph, and not a {type(agent).__name__}. "
            "Put @durable.tool on each of its tools.",
        )
    return agent


def _is(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _declared(function: Any, name: str, options: dict[str, Any]) -> Any:
    return function if is_tool(function) else as_tool(function, name=name, **options)


def _pydantic_ai(agent: Any, options: dict[str, Any]) -> None:
    def visit(toolset: Any) -> None:
        has_functions = _is(toolset, "pydantic_ai", "FunctionToolset")
        for tool in toolset.tools.values() if has_functions else ():
            function = _declared(tool.function, tool.name, options)
            tool.function = tool.function_schema.function = function

    for toolset in agent.toolsets:
        toolset.apply(visit)


def _openai_agents(agent: Any, options: dict[str, Any], seen: set[int]) -> None:
    def declared(tool: Any) -> Any:
        if not (function := getattr(tool, "__wrapped__", None)) or is_tool(function):
            return tool
        step = _declared(function, tool.name, options)
        made = sys.modules["agents"].function_tool(step, strict_mode=tool.strict_json_schema)
        return dataclasses.replace(tool, on_invoke_tool=made.on_invoke_tool)

    seen.add(id(agent))
    agent.tools = [declared(tool) for tool in agent.tools]
    for other in agent.handoffs:
        if _is(other, "agents", "Agent") and id(other) not in seen:
            _openai_agents(other, options, seen)


def _langgraph(graph: Any, options: dict[str, Any]) -> None:
    for part in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        for node in part.nodes.values():
            for name, tool in getattr(node.bound, "tools_by_name", {}).items():
                for field in ("func", "coroutine"):
                    if function := getattr(tool, field, None):
                        setattr(tool, field, _declared(function, name, options))
