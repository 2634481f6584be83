"""`Context`: what a workflow can do."""

from __future__ import annotations

import copy
import inspect
import random
import uuid
from collections.abc import Awaitable, Callable, Iterable
from datetime import UTC, datetime
from typing import Any, Literal, TypeVar, Unpack, overload

from msgspec.structs import replace

from onceward.agents.budget import Balance, ReadBalance
from onceward.agents.definition import Agent, Options, Prompt, TaskResult
from onceward.agents.loop import run_task
from onceward.agents.named.calls import Handle, send, spawn
from onceward.agents.services import SERVICES
from onceward.agents.sessions.tickets import OnBusy
from onceward.calls.defaults import Defaults
from onceward.calls.facts import Draw, Now, Question
from onceward.calls.signals import Receive
from onceward.errors import OncewardError
from onceward.execution.restarts import restart
from onceward.jsontext import dumps, loads
from onceward.models.protocol import Model
from onceward.replay.calls import CALL_SITE, began_in_format_1, here
from onceward.values.codecs import codec_for
from onceward.workflows.branches import name_and_title, name_of, resolved, run_branches
from onceward.workflows.programs import Invocation, as_invocation

T = TypeVar("T")
Item = TypeVar("Item")
MAX_NOTE = 64 * 1024

NAMELESS = Agent("")
_entropy = random.SystemRandom()


class TaskOptions(Options, total=False):
    label: str
    session: str | None
    on_busy: OnBusy


_OF_TASK = TaskOptions.__annotations__.keys() - Options.__annotations__.keys()


def split_task(
    first: Agent[Any] | Prompt, second: Prompt | None, options: dict[str, Any]
) -> tuple[Agent[Any], Prompt, dict[str, Any]]:
    """The agent, the prompt and the task's own options, from `(prompt)` or `(agent, prompt)`."""
    if isinstance(first, Agent) == (second is None):
        raise OncewardError("agent.invalid", "Give a prompt, or an Agent and then a prompt.")
    agent, prompt = (first, second) if isinstance(first, Agent) else (NAMELESS, first)
    assert prompt is not None
    if not options:
        return agent, prompt, options
    task = {name: value for name in _OF_TASK if (value := options.pop(name, None)) is not None}
    return agent.using(**options), prompt, task


class Context:
    """A workflow's first argument. It follows the branch that uses it, so closures may share it."""

    @overload
    async def agent(self, prompt: Prompt, /, **options: Unpack[TaskOptions]) -> TaskResult[str]: ...
    @overload
    async def agent(
        self, prompt: Prompt, /, *, output: type[T], **options: Unpack[TaskOptions]
    ) -> TaskResult[T]: ...
    @overload
    async def agent(
        self, agent: Agent[T], prompt: Prompt, /, **options: Unpack[TaskOptions]
    ) -> TaskResult[T]: ...
    @overload
    async def agent(self, first: Any, second: Any = None, /, **options: Any) -> TaskResult[Any]: ...
    async def agent(self, first: Any = None, second: Any = None, /, **options: Any) -> Any:
        """Run one task to its end. Raises `TaskFailed`."""
        if "prompt" in options:
            prompt = options.pop("prompt")
            first, second = (prompt, None) if first is None else (first, prompt)
        agent, prompt, task = split_task(first, second, options)
        return await run_task(agent, prompt, **task)

    @overload
    async def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        key: Callable[[Item], Any] | None = None,
        limit: int | None = None,
        return_exceptions: Literal[False] = False,
    ) -> list[T]: ...
    @overload
    async def map(
        self,
        fn: Callable[[Item], Awaitable[T]],
        items: Iterable[Item],
        *,
        key: Callable[[Item], Any] | None = None,
        limit: int | None = None,
        return_exceptions: bool,
    ) -> list[T | Exception]: ...
    async def map(
        self,
        fn: Callable[[Item], Any],
        items: Iterable[Item],
        *,
        key: Callable[[Item], Any] | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Run `fn` on each item, in independent branches. Results are in input order."""
        if not callable(fn):
            raise OncewardError("workflow.invalid", "map takes the function first: map(fn, items).")
        listed = list(items)
        named = [name_and_title(key(item) if key else item) for item in listed]
        names, titles = [name for name, _ in named], [title for _, title in named]
        return await run_branches(
            names, lambda i: fn(listed[i]), limit, return_exceptions, titles=titles
        )

    async def pipeline(
        self,
        items: Iterable[Item],
        *stages: Callable[[Any], Any],
        key: Callable[[Item], Any] | None = None,
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Pass each item through the stages, without waiting for the other items."""

        async def through(value: Any) -> Any:
            for stage in stages:
                value = await resolved(stage(value))
            return value

        return await self.map(
            through, items, key=key, limit=limit, return_exceptions=return_exceptions
        )

    async def parallel(
        self,
        *branches: Awaitable[Any] | Callable[[], Any] | list[Any],
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Run coroutines, or functions with no arguments, in branches named by position."""
        first = branches[0] if len(branches) == 1 else None
        jobs: list[Any] = list(first if isinstance(first, list | tuple) else branches)

        def start(index: int) -> Any:
            job = jobs[index]
            if isinstance(job, Invocation):
                return self.workflow(job)
            return job if inspect.isawaitable(job) else job()

        names = [f"#{index}" for index in range(len(jobs))]
        return await run_branches(names, start, limit, return_exceptions, positional=True)

    async def workflow(self, child: Invocation[T], *, key: Any = None) -> T:
        """Run another workflow in a branch of this run, named by the workflow and `key`."""
        program = as_invocation(child).program
        arguments: Any = loads(dumps(child.arguments))
        name = name_of(["workflow", program.name, key])
        if child.source is not None and not began_in_format_1():
            arguments = await Defaults([name, child.source], arguments, copy.deepcopy).run()
        [data] = await run_branches([name], lambda _: program.execute(arguments))
        return child.program.output_of(data)

    @overload
    async def ask(self, question: str, *, timeout: float | None = None) -> str: ...
    @overload
    async def ask(self, question: str, *, answer: type[T], timeout: float | None = None) -> T: ...
    @overload
    async def ask(self, question: str, *, answer: Any, timeout: float | None = None) -> Any: ...
    async def ask(self, question: str, *, answer: Any = str, timeout: float | None = None) -> Any:
        """Wait for a person's answer. Raises `TimeoutError`, or `Denied` if they decline."""
        return await Question(str(question), codec_for(answer), timeout).run()

    @overload
    async def receive(self, name: str, *, type: type[T], timeout: float | None = None) -> T: ...
    @overload
    async def receive(self, name: str, *, type: Any = Any, timeout: float | None = None) -> Any: ...
    async def receive(self, name: str, *, type: Any = Any, timeout: float | None = None) -> Any:
        """The oldest signal of this name that fits `type`, once sent. Raises `TimeoutError`."""
        return await Receive(name, codec_for(type), timeout).run()

    async def restart(self, again: Invocation[T]) -> T:
        """Unwind the body, and run it again with these arguments and a fresh journal.

        The run keeps its id, its tags, its budget and its unread signals.
        """
        program = as_invocation(again).program
        key = program.definition.key if program.definition else None
        restart(program.name, key, again.arguments)

    async def now(self) -> datetime:
        """The time, in UTC."""
        seconds = await Now().run()
        return datetime.fromtimestamp(seconds, UTC)

    async def uuid(self, key: Any = None) -> uuid.UUID:
        """A random UUID. With a key it survives edits to the workflow and its arguments."""
        return uuid.UUID(await Draw("uuid", lambda: str(uuid.uuid4()), key).run())

    async def random(self, key: Any = None) -> float:
        """A random number from 0 up to 1, with `key` as for `uuid`."""
        return float(await Draw("random", _entropy.random, key).run())

    async def spawn(
        self,
        agent: Agent[T],
        prompt: Prompt,
        *,
        name: str | None = None,
        model: str | Model | None = None,
    ) -> Handle[T]:
        """Start an agent in the background. It outlives this run, and can be woken by `name`."""
        return await spawn(agent, prompt, name, model)

    async def send(self, name: str | Handle[Any], text: Prompt) -> Handle[Any]:
        """Write to an agent, by name or id. The handle's `result` is its answer."""
        return await send(name, text)

    async def budget(self) -> Balance:
        """The run's limit, what its line has spent, and what is left."""
        found: Balance = await ReadBalance(SERVICES.get().meter).run()
        return found

    def phase(self, name: str) -> Phase:
        """Group what follows under `name`: until the next phase, or to the end of a `with`."""
        site = here()
        inside = replace(site, phase=str(name)[:200])
        CALL_SITE.set(inside)
        site.execution.note("phase", inside.phase, inside)
        return Phase(site.phase)

    def log(self, text: str) -> None:
        """Add a line to the run's story. A recovery does not repeat it."""
        site = here()
        site.execution.note("log", str(text)[:MAX_NOTE], site)


class Phase:
    def __init__(self, outer: str) -> None:
        self._outer = outer

    def __enter__(self) -> None:
        return None

    def __exit__(self, *_: object) -> None:
        CALL_SITE.set(replace(CALL_SITE.get(), phase=self._outer))
