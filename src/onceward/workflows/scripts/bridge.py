"""Carries out a script's requests, as calls of the ordinary `Context` on the workflow's loop."""

from __future__ import annotations

import asyncio
import contextvars
from concurrent.futures import Future
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from onceward.agents.definition import Agent
from onceward.agents.output import Output
from onceward.calls.facts import Question
from onceward.errors import OncewardError
from onceward.replay.calls import CALL_SITE, began_in_format_1, here
from onceward.values.codecs import Codec, patched, plain
from onceward.values.schemas import schema_problem
from onceward.workflows.branches import name_of, run_branches
from onceward.workflows.context import NAMELESS, Context
from onceward.workflows.scripts.allow import Allow, pick
from onceward.workflows.scripts.crossing import OverLimit, bounded_schema
from onceward.workflows.scripts.sandbox import ROOT, BranchId, Request, Result, Sandbox, Turn

BRIEF_TURN = 0.002
"""Seconds for which the host's loop waits for the sandbox, before it turns to other work."""


class AgentOptions(Struct, forbid_unknown_fields=True):
    agent: str | None = None
    instructions: str | None = None
    model: str | None = None
    tools: list[str] | None = None
    output: Any = None
    label: str | None = None
    max_turns: int | None = None
    timeout: float | None = None


class SchemaCodec(Codec):
    is_plain = True

    def __init__(self, schema: Any) -> None:
        self._atoms = set()
        self.schema = Output(bounded_schema(schema)).plain

    def load(self, data: Any) -> Any:
        if problem := schema_problem(data, self.schema):
            raise ValueError(problem)
        return data

    def accept(self, given: Any) -> Any:
        return patched(self.load(plain(given)))


class Bridge:
    def __init__(self, source: str, allow: Allow) -> None:
        self._sandbox, self._allow, self._ctx = Sandbox(source, allow.limits), allow, Context()
        self._loop = here().execution.loop
        self._branches: dict[BranchId, contextvars.Context] = {ROOT: contextvars.copy_context()}
        self._forks: dict[int, tuple[asyncio.Future[None], asyncio.Task[Any]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._results: list[Result] = []
        self._woken: asyncio.Future[None] = self._loop.create_future()
        self._agents = 0

    async def run(self, args: dict[str, Any]) -> Any:
        site = here()
        execution = site.execution
        try:
            # A run that has begun passed the check, and a newer checker must not strand it.
            work = self._sandbox.start(
                args, execution.run.line, site.phase, not execution.index.own_format
            )
            while True:
                turn = await self._settle(work)
                over = turn.finished or turn.error is not None
                for request in turn.requests:
                    self._dispatch(request, over)
                if turn.error:
                    raise turn.error
                if turn.finished:
                    return turn.output
                await self._woken
                self._woken = self._loop.create_future()
                results, self._results = self._results, []
                work = self._sandbox.resume(results)
        finally:
            # The script is never told of a park or a cancellation, so it cannot swallow one.
            self._sandbox.close()
            for task in (tasks := list(self._tasks)):
                task.cancel()
            if tasks:
                await asyncio.wait(tasks)

    async def _settle(self, work: Future[Turn]) -> Turn:
        """Nothing else in the workflow moves meanwhile, so a turn's length changes no order."""
        try:
            work.result(BRIEF_TURN)
        except TimeoutError:
            self._loop.held = work
        await asyncio.sleep(0)
        return work.result()

    def _dispatch(self, request: Request, over: bool) -> None:
        if request.branch not in self._branches:
            raise OncewardError("script.invalid", "A task outlived its branch. Await it there.")
        context = self._branches[request.branch].copy()
        context.run(_enter_phase, request.phase)
        if request.operation in ("log", "phase"):
            context.run(getattr(self._ctx, request.operation), "".join(map(str, request.values)))
        elif not over:
            self._agents += request.operation in ("agent", "workflow")
            if self._agents > (limit := self._allow.limits.agents):
                raise OverLimit("script.too_many_agents", f"A script may run {limit:,} agents.")
            task = self._loop.create_task(self._serve(request), context=context)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, request: Request) -> None:
        try:
            if request.operation == "fork":
                return await self._fork(request.id, *request.values)
            value = await getattr(self, f"_do_{request.operation}")(*request.values)
        except Exception as error:
            value = error
        self._reply(request.id, value)

    def _reply(self, id: int, value: Any) -> None:
        self._results.append((id, value))
        if not self._woken.done():
            self._woken.set_result(None)

    async def _fork(self, id: int, items: list[Any]) -> None:
        """Hold a branch open for each item, until the script joins them."""
        if len(self._branches) + len(items) > self._allow.limits.calls:
            raise ValueError(f"at most {self._allow.limits.calls:,} branches may be open")
        joined, task = self._loop.create_future(), asyncio.current_task()
        assert task
        self._forks[id] = joined, task

        async def hold(index: int) -> None:
            self._branches[id, index] = contextvars.copy_context()
            if index == len(items) - 1:
                self._reply(id, id)
            await joined
            del self._branches[id, index]

        await run_branches(list(map(name_of, items)), hold, len(items))

    async def _do_join(self, fork: int) -> None:
        joined, task = self._forks.pop(fork)
        joined.set_result(None)
        await task

    async def _do_agent(self, prompt: str, given: dict[str, Any]) -> list[Any]:
        allow = self._allow
        try:
            options = {k: v for k, v in asdict(msgspec.convert(given, AgentOptions)).items() if v}
        except msgspec.ValidationError as error:
            raise OncewardError("agent.invalid", f"Bad options: {error}.") from None
        agent: Agent[Any] = NAMELESS
        if "agent" in options:
            agent = pick("agent", options.pop("agent"), allow.agents)
            if fixed := options.keys() & {"instructions", "model", "tools"}:
                raise OncewardError(
                    "script.not_allowed", f"A script cannot change a named agent's {min(fixed)}."
                )
        if "model" in options:
            pick("model", options["model"], allow.models)
        if "tools" in options:
            options["tools"] = [pick("tool", name, allow.tools) for name in options["tools"]]
        if "output" in options:
            bounded_schema(options["output"])
        for name in ("max_turns", "timeout"):
            if name in options and (most := getattr(agent, name)):
                options[name] = min(options[name], most)
        result = await self._ctx.agent(agent, prompt, **options)
        output = result.output
        if "output" not in options and not isinstance(agent.output, dict):
            output = agent.codec.show(output)
        return [output, result.task_id, result.session_id, asdict(result.usage)]

    async def _do_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        tool = pick("tool", name, self._allow.tools)
        value = await tool.call_with_json(arguments, None if began_in_format_1() else "script")
        return tool.signature.result.show(value)

    async def _do_workflow(self, name: str, arguments: dict[str, Any], key: Any) -> Any:
        flow = pick("workflow", name, self._allow.workflows)
        value = await self._ctx.workflow(flow.with_json(arguments), key=key)
        return flow.signature.result.show(value)

    async def _do_ask(self, question: str, schema: Any, timeout: float | None) -> Any:
        seconds = None if timeout is None else float(timeout)
        return await Question(str(question), SchemaCodec(schema), seconds).run()

    async def _do_budget(self) -> Any:
        return msgspec.to_builtins(await self._ctx.budget())

    async def _do_now(self) -> Any:
        return await self._ctx.now()

    async def _do_uuid(self, key: Any) -> str:
        return str(await self._ctx.uuid(key))

    async def _do_random(self, key: Any) -> float:
        return await self._ctx.random(key)

    async def _do_sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


def _enter_phase(phase: str) -> None:
    if (site := CALL_SITE.get()).phase != phase:
        CALL_SITE.set(replace(site, phase=phase))
