"""The cases. Each fills a store for its size, and then says one action in three ways."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from benchmarks.features import flows
from benchmarks.wide.commands import in_batches
from onceward import Engine

ALL = "--all", "--yes"


class Action(NamedTuple):
    library: Callable[[Engine], Awaitable[Any]]
    command: tuple[str, ...]
    request: tuple[str, str, dict | None]
    """The method, the path and the body."""
    leaves: dict[str, int]
    """How many runs are in each of these statuses afterwards."""
    wording: str = flows.WORDING
    """If it is another, the action meets edited code."""


class Case(NamedTuple):
    title: str
    prepare: Callable[[Engine, int], Awaitable[Action]]


CASES = {}


def case(name, title, **options):
    def add(prepare):
        CASES[name] = Case(title, partial(prepare, **options))
        return prepare

    return add


def tickets(engine, n, own=None):
    """Parked runs. They are all Ada's, or with `own` only the oldest so many."""

    def start(index):
        user = "ada" if own is None or index < own else f"user{index}"
        return engine.run(flows.ticket(f"order {index}."), tags={"user": user})

    return in_batches(start, n)


def starting(flow, leaves, **arguments):
    return Action(
        lambda engine: engine.run(flow(**arguments)),
        ("run", f"{flows.__file__}:{flow.name}", "--args", json.dumps(arguments)),
        ("POST", "/runs", {"workflow": flow.name, "arguments": arguments}),
        leaves,
    )


@case("signals/send", "A signal to a run that has received that many")
async def send_signal(engine, n):
    run = await engine.start(flows.listen(n + 1))
    for index in range(n):
        await engine.signal(run, "event", index)
        if index % 500 == 0 or index == n - 1:
            await engine.recover(run)
    return Action(
        lambda engine: engine.signal(run.id, "event", 0),
        ("signal", run.id, "event", "0"),
        ("POST", f"/runs/{run.id}/signals", {"name": "event", "value": 0}),
        {"completed": 1},
    )


@case("restart", "A run that restarts that often")
async def restart(engine, n):
    return starting(flows.countdown, {"completed": 1}, n=n)


@case("once_per/new", "A run of that many `once_per` keys, all new", again=False)
@case("once_per/used", "A run of that many `once_per` keys, all used", again=True)
async def once_per(engine, n, again):
    await engine.run(flows.welcomes(n * again))
    return starting(flows.welcomes, {"completed": 2}, n=n)


@case("runs/status", "The newest 100 in a status, among that many", status="parked")
@case("runs/tag", "The run with a tag, among that many", tag="user=ada")
@case("runs/search", "The run with some text, among that many", search="0.")
async def filtered(engine, n, **filters):
    await tickets(engine, n, own=1)
    [(name, value)] = filters.items()
    options = {"tags": {"user": "ada"}} if name == "tag" else filters
    return Action(
        lambda engine: engine.runs(**options),
        ("runs", f"--{name}", value),
        ("GET", f"/runs?{name}={value}", None),
        {"parked": n},
    )


@case("resume/all", "`resume --all` of that many runs", keep=False)
@case("keep/all", "`resume --all --keep` of that many, after an edit", keep=True)
async def resume_all(engine, n, keep):
    await tickets(engine, n)

    async def resume(engine):
        await engine.resume_all(await engine.select("resume"), keep=keep)

    command = "resume", *ALL, *["--keep"] * keep
    request = "POST", "/runs/resume", {"all": {}, "keep": keep}
    leaves = {"parked": n, "superseded": n}
    return Action(resume, command, request, leaves, "Check" if keep else flows.WORDING)


@case("keep/one", "`resume --keep` of a run of that many agents")
async def keep_one(engine, n):
    run = await engine.run(flows.audit(n))
    return Action(
        lambda engine: engine.resume(run.id, keep=True),
        ("resume", run.id, "--keep"),
        ("POST", f"/runs/{run.id}/resume", {"keep": True}),
        {"completed": 2},
        "Check",
    )


@case("cancel/all", "`cancel --all` of that many runs")
async def cancel_all(engine, n):
    await tickets(engine, n)

    async def cancel(engine):
        await engine.cancel_all(await engine.select("cancel"))

    return Action(cancel, ("cancel", *ALL), ("POST", "/runs/cancel", {"all": {}}), {"cancelled": n})


@case("decide/runs", "`approve --all` of that many runs' gates", runs=True)
@case("decide/gates", "`approve --all` of that many gates of one run", runs=False)
async def decide_all(engine, n, runs):
    await (tickets(engine, n) if runs else engine.run(flows.release(n)))

    async def decide(engine):
        await engine.decide_all(await engine.gates(), "approve")

    request = "POST", "/gates/decide", {"verdict": "approve", "all": {}}
    return Action(decide, ("approve", *ALL), request, {"completed": n if runs else 1})


@case("erase/all", "Erasing that many runs", own=None)
@case("erase/one", "Erasing one run among that many", own=1)
async def erase(engine, n, own):
    await tickets(engine, n, own)
    return Action(
        lambda engine: engine.erase(tags={"user": "ada"}),
        ("erase", "--tag", "user=ada", "--yes"),
        ("POST", "/erase", {"tags": {"user": "ada"}}),
        {"parked": n - (own or n), "cancelled": 0},
    )


@case("fork/one", "A fork of a run of that many agents")
async def fork(engine, n):
    run, arguments = await engine.run(flows.audit(n)), {"last": "Rank"}
    return Action(
        lambda engine: engine.fork(run.id, args=arguments),
        ("fork", run.id, "--args", json.dumps(arguments)),
        ("POST", f"/runs/{run.id}/fork", {"arguments": arguments}),
        {"completed": 2},
    )


@case("fork/all", "`fork --all` of that many runs")
async def fork_all(engine, n):
    await in_batches(lambda _: engine.run(flows.audit(1)), n)

    async def fork(engine):
        await engine.fork_all(await engine.select("fork"))

    request = "POST", "/runs/fork", {"all": {}}
    return Action(fork, ("fork", *ALL), request, {"completed": 2 * n}, "Check")


@case("diff", "The diff of two runs of that many agents, half shared")
async def diff(engine, n):
    a, b = [(await engine.run(flows.audit(count))).id for count in (n, n // 2)]
    request = "GET", f"/runs/{a}/diff/{b}", None
    return Action(lambda engine: engine.diff(a, b), ("diff", a, b), request, {"completed": 2})


@case("check", "`check` of that many runs")
async def check(engine, n):
    await tickets(engine, n)
    request = "POST", "/runs/check", {"all": {}}
    return Action(lambda engine: engine.check(), ("check", flows.__file__), request, {"parked": n})


@case("schedules/list", "Listing that many schedules", adding=False)
@case("schedules/put", "Adding a schedule to that many", adding=True)
async def schedules(engine, n, adding):
    cron = "0 0 29 2 *"

    def put(engine, name):
        return engine.schedules.put(f"job{name}", flows.audit(1), cron=cron)

    await in_batches(partial(put, engine), n)
    if not adding:
        listing = "GET", "/schedules", None
        return Action(lambda engine: engine.schedules.list(), ("schedules",), listing, {})
    return Action(
        partial(put, name=""),
        ("schedule", "job", f"{flows.__file__}:audit", "--cron", cron, "--args", '{"n": 1}'),
        ("PUT", "/schedules/job", {"workflow": "audit", "arguments": {"n": 1}, "cron": cron}),
        {},
    )


@case("on_busy/queue", "Approving a task that so many are queued behind", on_busy="queue")
@case("on_busy/steer", "Approving a task that so many steer", on_busy="steer")
async def on_busy(engine, n, on_busy):
    [gate] = (await engine.run(flows.say("Sign"))).gates
    await in_batches(lambda index: engine.run(flows.say(f"Also {index}", on_busy)), n)
    return Action(
        lambda engine: engine.approve(gate.id),
        ("approve", gate.id),
        ("POST", f"/gates/{gate.id}/approve", {}),
        {"completed": n + 1},
    )


@case("on_busy/interrupt", "Interrupting a task in a session of that many turns")
async def interrupt(engine, n):
    for index in range(n):
        await engine.run(flows.say(f"Turn {index}"))
    await engine.run(flows.say("Sign"))
    leaves = {"completed": n + 1, "failed": 1}
    return starting(flows.say, leaves, text="Stop", on_busy="interrupt")
