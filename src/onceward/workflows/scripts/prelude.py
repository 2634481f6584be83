# mypy: ignore-errors
"""Runs inside the sandbox before each script, and makes its `ctx`.

A script can reach `_onceward` itself, so nothing here is a guard: the host checks each request.
"""

import asyncio as _asyncio

TaskFailed = RuntimeError
Denied = PermissionError

# A script shares these globals, and may well call a variable `type` or `list`.
_isinstance, _len, _list = isinstance, len, list
_range, _str, _tuple, _type = range, str, tuple, type

_OPEN_BRANCHES = 1000
_SCHEMAS = [(str, "string"), (int, "integer"), (float, "number"), (bool, "boolean")]
_entered = []
"""The branch that has just started. The next request tells the host."""
_has_tasks = False
"""Whether the script may start tasks. If so, branches start one at a time, each when all else
waits, so that the host can tell whose tasks they are."""


def _host(operation, *values):
    return _onceward(operation, _entered.pop() if _entered else None, values)  # noqa: F821


def _schema(shape):
    for kind, name in _SCHEMAS:
        if shape is kind:
            return {"type": name}
    return shape


def _is_awaitable(value):
    return _type(value).__name__ in ("coroutine", "Task")


async def _branches(names, start, limit, return_exceptions):
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be at least 1, not {limit}")
    if not names:
        return []
    fork = await _host("fork", names)

    async def run(index):
        _entered.clear()
        _entered.append((fork, index))
        if _has_tasks:
            await _host("enter")
        value = start(index)
        return await value if _is_awaitable(value) else value

    # A task for each item, because only a task keeps the line of its exception.
    tasks = []

    async def run_in_turn():
        while _len(tasks) < _len(names):
            tasks.append(_asyncio.create_task(run(_len(tasks))))
            await _asyncio.wait([tasks[-1]])

    limit = limit or _OPEN_BRANCHES
    if _len(names) <= limit:
        tasks.extend([_asyncio.create_task(run(index)) for index in _range(_len(names))])
        for task in tasks:
            if not task.done():
                await _asyncio.wait([task])
    else:
        await _asyncio.gather(*[run_in_turn() for _ in _range(limit)])
    await _host("join", fork)
    if return_exceptions:
        return [task.exception() or task.result() for task in tasks]
    return [task.result() for task in tasks]


class TaskResult:
    def __init__(self, fields):
        self.output, self.task_id, self.session_id, self.usage = fields


class _Phase:
    def __init__(self, outer):
        self._outer = outer

    def __enter__(self):
        return None

    def __exit__(self, *details):
        _host("end_phase", self._outer)


class _Context:
    async def agent(self, prompt, *, output=None, **options):
        if output is not None and output is not _str:
            options["output"] = _schema(output)
        return TaskResult(await _host("agent", prompt, options))

    async def map(self, fn, items, *, key=None, limit=None, return_exceptions=False):
        listed = _list(items)
        names = listed if key is None else [key(item) for item in listed]
        return await _branches(names, lambda i: fn(listed[i]), limit, return_exceptions)

    async def pipeline(self, items, *stages, **options):
        async def through(value):
            for stage in stages:
                value = stage(value)
                if _is_awaitable(value):
                    value = await value
            return value

        return await self.map(through, items, **options)

    async def parallel(self, *branches, limit=None, return_exceptions=False):
        listed = _len(branches) == 1 and _isinstance(branches[0], (_list, _tuple))
        jobs = branches[0] if listed else branches

        def start(index):
            return jobs[index] if _is_awaitable(jobs[index]) else jobs[index]()

        names = [f"#{index}" for index in _range(_len(jobs))]
        return await _branches(names, start, limit, return_exceptions)

    async def tool(self, name, /, **arguments):
        return await _host("tool", name, arguments)

    async def workflow(self, name, args=None, *, key=None):
        return await _host("workflow", name, args or {}, key)

    async def ask(self, question, *, answer=None, timeout=None):
        return await _host("ask", question, _schema(answer or _str), timeout)

    async def budget(self):
        return await _host("budget")

    async def now(self):
        return await _host("now")

    async def uuid(self, key=None):
        return await _host("uuid", key)

    async def random(self, key=None):
        return await _host("random", key)

    def phase(self, name):
        return _Phase(_host("phase", _str(name)))

    def log(self, text):
        _host("log", _str(text))


def print(*values, sep=" ", **ignored):
    _host("log", sep.join([_str(value) for value in values]))


ctx = _Context()
