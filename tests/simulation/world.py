"""One seed: a program's life through crashes, decisions and edits, on the real engine."""

import asyncio
import contextlib
import math
from collections import Counter
from random import Random
from unittest import mock
from weakref import WeakKeyDictionary

from onceward import Budget, Engine, OncewardError
from onceward.execution import threads
from onceward.execution.live import LiveExecution
from onceward.models.config import Config
from onceward.stores.memory import MemoryStore
from onceward.stores.protocol import Append, LeaseLost, Put, Unavailable
from onceward.testing import ScriptedModel
from tests.simulation.facts import REPLY_TOKENS, STAMP, Violation
from tests.simulation.interpreter import renamed, simulated
from tests.simulation.oracle import Oracle
from tests.simulation.outside import reply
from tests.simulation.person import Person
from tests.simulation.programs import Author
from tests.simulation.virtual import FastClock, run_virtually

MAX_PROCESSES = 400
MAX_CRASHES = 4
"""Between revisions: one more without progress, and the engine rightly gives the run up."""
EXPECTED_FAILURES = ("Flake", "TimeoutError", "Agent agents failed: x")


class Process:
    """A process's view of the store. Any write may lose its acknowledgement, or be the last."""

    def __init__(self, world):
        self.world, self.dead, self.writes = world, False, []
        self.current = None
        """The pass of the body that it has moved, in what it is doing now."""
        self.intents, self.finished = set(), 0
        """Of the calls that need a thread: their intents' positions, and how many have ended."""

    def __getattr__(self, name):
        if self.dead and name != "listen":
            raise LeaseLost("a dead process")
        return getattr(self.world.store, name)

    async def open(self):
        """The world keeps the store open."""

    async def close(self):
        await asyncio.gather(*self.writes, return_exceptions=True)

    def commit(self, batch):
        self.writes.append(asyncio.create_task(self._commit(batch)))
        return asyncio.shield(self.writes[-1])

    async def _commit(self, batch):
        world = self.world
        fault = world.next_fault()
        await world.pause()
        self.dead |= fault == "crash before a write"
        if not self.dead:
            await world.store.commit(batch)
            for write in batch.writes:
                self._watch(write)
            await world.pause()
        self.dead |= fault == "crash after a write"
        if self.dead:
            raise LeaseLost("a dead process")
        if fault == "lost acknowledgement":
            raise Unavailable("The acknowledgement was lost.")

    def _watch(self, write):
        oracle = self.world.oracle
        if isinstance(write, Put) and write.row.state == "decided":
            oracle.decided.update(STAMP.findall(write.row.data.decode()))
        for entry in write.entries if isinstance(write, Append) else ():
            # A key's failure is stored before the journal's record, so it may still be in doubt.
            if entry.part != "effect":
                oracle.recorded.update(STAMP.findall(entry.data.decode()))
            if entry.kind == "intent" and b'"name":"threaded"' in entry.data:
                self.intents.add(entry.seq)
            if len(self.intents) - self.finished > threads.PER_SCOPE:
                oracle.fail("needless gate", "a call that had no thread yet could be in doubt")


class World:
    def __init__(self, seed, store=None, speed=1, focus=(), warm=False):
        """With `warm`, one process does most things, and keeps parked runs in its memory."""
        self.warm, self.resident, self.passes = warm, None, WeakKeyDictionary()
        self.seed, self.random, self.clock = seed, Random(seed), FastClock(speed)
        self.store = store or MemoryStore(self.clock)
        self.scope = f"seed{seed}"
        self.lease = 30 if store is None else 1
        self.oracle, self.author = Oracle(), Author(Random(f"program {seed}"), focus)
        self.editions = [self.author.program()]
        self.fault_rate = self.random.choice([0, 0.05, 0.15, 0.3])
        self.write_seconds = self.random.choice([0, 0.02, 0.2])
        self.crashes, self.counts, self.story = 0, Counter(), []
        self.run, self.person = None, Person(self)
        self.callers, self.plans = {}, {}
        """By text: who makes a model's or a tool's call, and the tools that a prompt leads to."""
        self.versions = {}
        """By the id of a run, its `Oracle.version`."""
        self.cancels = self.random.choice([0, 0, 1, 2])
        if self.random.random() < 0.25:
            self.oracle.budget = REPLY_TOKENS * self.random.choice([1, 3, 6])

    def note(self, what, detail=""):
        self.counts[what] += 1
        self.story.append(f"{what} {detail}")

    async def pause(self):
        if self.write_seconds:
            await self.clock.sleep(self.write_seconds * self.random.random())

    def next_fault(self):
        if self.random.random() >= self.fault_rate:
            return None
        fault = "lost acknowledgement"
        if self.crashes < MAX_CRASHES and self.random.random() < 0.6:
            fault = self.random.choice(["crash before a write", "crash after a write"])
            self.crashes += 1
        self.note(fault)
        return fault

    def engine(self, store):
        model = ScriptedModel(reply)
        options = {"scope": self.scope, "clock": self.clock, "lease": self.lease}
        return Engine(store, model=model, config=Config(), **options)

    async def live(self):
        """Raises the first `Violation`."""
        try:
            await self._live()
        except Violation as violation:
            editions = [f"edition {i}:\n{edition}" for i, edition in enumerate(self.editions)]
            violation.add_note("\n".join([f"seed {self.seed}", *editions, *self.story]))
            raise
        finally:
            await self.end_resident()
        self.counts["executions"] = len(self.oracle.executions)
        return self.counts

    async def _live(self):
        random, revisions = self.random, self.random.randint(1, 4)
        budget = None if self.oracle.budget == math.inf else Budget(tokens=self.oracle.budget)
        while self.run is None:
            await self.in_process("start", lambda engine: engine.run(simulated(0), budget=budget))
        while True:
            ended = self.run.ended_at is not None
            if revisions and (ended or random.random() < 0.15) and not self.stopping:
                revisions -= 1
                await self.revise()
            elif ended:
                return
            elif self.cancels and random.random() < 0.3:
                await self.in_process("cancel", self.cancel)
            else:
                await self.go_on()

    @property
    def stopping(self):
        """Whether the run may have been asked to stop, and has not ended."""
        return self.oracle.cancelled and self.run.ended_at is None

    async def cancel(self, engine):
        self.cancels -= 1
        self.oracle.cancelled = self.oracle.troubled = True
        await engine.cancel(self.run)

    async def go_on(self):
        random, run = self.random, self.run
        if run.wakes_at and (not run.gates or random.random() < 0.2):
            self.clock.skip_to(run.wakes_at + random.choice([0.001, 5000]))
        gates = [gate for gate in run.gates if random.random() < 0.8]
        if gates:
            await self.in_process("decide", lambda engine: self.person.decide(engine, gates))
        way = random.choice(["recover", "work", "resume"])
        if self.warm and random.random() < 0.8:  # Any change of way replays the run.
            way = ["recover", "work"][self.seed // 2 % 2]
        if way == "resume" and not self.stopping:
            await self.resume(run.arguments["edition"])
        elif way == "work":
            await self.in_process(way, lambda engine: engine.work(until_idle=True))
        else:
            await self.in_process("recover", lambda engine: engine.recover(run))

    async def revise(self):
        edition, redo = self.run.arguments["edition"], []
        how = self.random.choice([*["edit"] * 4, "undo", "undo", "recheck", "redo", "nothing"])
        if how == "undo" and edition:
            edition = self.random.randrange(edition)
        elif how in ("edit", "undo"):
            self.editions.append(self.author.edit(self.editions[edition]))
            how, edition = "edit", len(self.editions) - 1
        elif how == "redo":
            ran = [x for x in self.oracle.executions.values() if not x.failed]
            tools = {
                x.caller.tool for x in ran if x.caller.identity and x.stamp in self.oracle.recorded
            }
            redo = self.random.sample(sorted(tools), min(len(tools), 1))
        self.note(how, f"{redo or ''} to edition {edition}")
        await self.resume(edition, how == "recheck", redo)
        self.crashes = min(self.crashes, 1)

    async def resume(self, edition, recheck=False, redo=()):
        source, ended = self.run, self.run.ended_at is not None
        self.oracle.resume(edition=edition, recheck=recheck, redo=redo, ended=ended)
        options = {"args": {"edition": edition}, "recheck": recheck, "redo": redo}
        options["workflow"] = renamed if self.editions[edition].renamed else simulated
        while self.run.id == source.id:
            await self.in_process("resume", lambda engine: engine.resume(source, **options))

    async def meddle(self, engine):
        """Decide gates, or cancel the run, while the process is executing it."""
        with contextlib.suppress(LeaseLost):
            await self.clock.sleep(self.random.random())
            if self.cancels and (run := await self.newest(engine)) and self.random.random() < 0.5:
                self.note("cancel")
                self.run = self.run or run
                await self.cancel(engine)
            else:
                await self.person.decide(engine, await engine.gates())

    async def newest(self, engine):
        runs = await engine.runs()
        return next((run for run in runs if run.workflow in (simulated.name, renamed.name)), None)

    async def in_process(self, what, action):
        """Do one thing in a process, which may die, and look at the run afterwards."""
        self.note(what)
        self.counts["processes"] += 1
        process, engine = await self.choose_process()
        asyncio.get_running_loop().process, process.current = process, None
        try:
            async with asyncio.timeout(3000 if self.clock.speed == 1 else 60):
                meddle = what != "decide" and self.random.random() < 0.2
                async with engine as engine:
                    await self._act(process, engine, action, meddle)
        except TimeoutError:
            self.oracle.fail("hang", f"{what} never returned")
        if self.counts["processes"] > MAX_PROCESSES:
            self.oracle.fail("hang", "the run never ends")
        await self._inspect(process)
        if self.oracle.violations:
            raise self.oracle.violations[0]

    async def choose_process(self):
        if not self.warm or self.random.random() < 0.1:
            process = Process(self)
            return process, self.engine(process)
        if not self.resident:
            process = Process(self)
            self.resident = process, await self.engine(process).__aenter__()
        return self.resident[0], self.residing()

    @contextlib.asynccontextmanager
    async def residing(self):
        """Like `async with engine`, except that only its death closes the engine."""
        process, engine = self.resident
        yield engine
        await engine._children.finish(wait=True)
        await process.close()
        if process.dead or engine.runtime.tasks:
            await self.end_resident()

    async def end_resident(self):
        if resident := self.resident:
            self.resident = None
            await resident[1].__aexit__(None)

    def woke(self, execution):
        self.note("warm wake")
        if execution in self.passes:  # A spawned agent's run has none.
            execution.host_loop.process.current = self.passes[execution]

    async def _act(self, process, engine, action, meddle):
        person = asyncio.create_task(self.meddle(engine)) if meddle else None
        try:
            await action(engine)
        except OncewardError as error:
            if not process.dead:
                self.oracle.fail("refused", f"{error.code}: {error}")
        if person:
            await person

    async def _inspect(self, process):
        async with self.engine(Process(self)) as engine:
            if not (run := await self.newest(engine)):
                return
            self.run, lines = run, {(self.scope, run.line) for run in await engine.runs()}
        self.versions[run.id] = self.oracle.version
        self.story.append(f"  -> {run.status} {run.error or ''}")
        for lease in await self.store.leases(sorted(lines)):
            if lease.holder:
                await self.store.renew([(self.scope, lease.line, lease.epoch)], -1)
        if run.status == "diverged":
            self.oracle.fail("diverged", run.error.message)
        elif run.error and not (
            run.error.code == "run.cancelled" or run.error.message.startswith(EXPECTED_FAILURES)
        ):
            kind = "hang" if run.error.code == "workflow.deadlock" else "failed"
            self.oracle.fail(kind, f"{run.error}\n{run.error.traceback}")
        elif process.current and not process.dead and run.status != "running":
            self.oracle.rest(process.current, run.status)
            self.person.look_at(run, process.current)


def simulate(seed, focus=(), warm=False):
    """Live one seed on the memory store, in virtual time. Returns counts of what happened."""
    wake = LiveExecution.wake

    def watched(execution, *arguments):
        execution.host_loop.process.world.woke(execution)
        wake(execution, *arguments)

    async def live():
        return await World(seed, focus=focus, warm=warm).live()

    with mock.patch.object(LiveExecution, "wake", watched):
        return run_virtually(live, seed)
