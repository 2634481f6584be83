"""The workflow that runs a generated program."""

import asyncio
import contextlib
import sys
import zlib
from contextvars import ContextVar
from dataclasses import dataclass, replace

from onceward import Denied, TaskFailed, workflow
from onceward.execution.preview import DryRun
from onceward.replay.calls import here
from tests.simulation.facts import EFFECTS, STAMP, Caller, Pass
from tests.simulation.outside import BOARD, HELPER, SETTINGS, TOOLS, Argument, Flake, steps_with

NESTED = ContextVar("nested")
EXPECTED = (Flake, TaskFailed, TimeoutError)
STEPS = steps_with(once="once")
RENAMED_STEPS = steps_with(once="renamed")


@dataclass
class Strand:
    """One task's own knowledge: where it is, and what has truly happened before."""

    path: str = ""
    branch: tuple = ()
    after: frozenset = frozenset()
    keyed: frozenset = frozenset()
    spared: frozenset = frozenset()
    value: str = ""
    reads: frozenset = frozenset()
    """Since its branch was forked, and in the branches that it joined."""
    answers: frozenset = frozenset()
    exact: bool = True
    """False once its branch may have received something that this task does not know of."""
    handling: bool = False
    cleanup: bool = False


class Interpreter:
    def __init__(self, ctx, steps):
        self.ctx, self.steps = ctx, steps
        process = here().execution.host_loop.process
        self.world, self.oracle = process.world, process.world.oracle
        self.current = Pass()
        if not isinstance(here().execution, DryRun):  # One of those checks each answer.
            process.current = self.world.passes[here().execution] = self.current

    async def main(self, edition):
        return (await self.run(self.world.editions[edition].body, Strand())).replace("#", "%")

    async def run(self, body, strand):
        for node in body:
            await getattr(self, f"do_{node.kind}", self.do_step)(node, strand)
        return strand.value

    def observe(self, node, strand, outcome):
        # A pass that is being thrown away still runs its `finally` blocks, to no effect.
        if here().execution.closed:
            raise asyncio.CancelledError
        self.oracle.observe(self.current, f"{node.id}{strand.path}", outcome)

    def caller(self, node, strand, kind, suffix="", **fields):
        identity = f"{node.id}{strand.path}{suffix}"
        name = f"{kind}-{'same' if node.duplicate else identity}"
        given = zlib.crc32(strand.value.encode()) if node.uses_input else ""
        known = {
            "identity": identity,
            "branch": strand.branch,
            "after": strand.after,
            "keyed": strand.keyed,
            "spared": strand.spared,
            "seen": strand.reads | strand.answers if strand.exact else None,
            "flaky": node.flaky,
            "handling": strand.handling,
            "cleanup": strand.cleanup,
            "position": len(self.current.trace),
        }
        caller = Caller(kind, name=name, text=f"{name} v{node.version} {given}", **known | fields)
        self.oracle.ask(self.current, caller)
        return caller

    def receive(self, caller, strand, outcome):
        if caller.kind == "constant" and not isinstance(outcome, Flake):
            strand.reads |= {caller.text}
            strand.exact &= caller.has_a_fixed_key
        elif not (stamps := STAMP.findall(str(outcome))):
            strand.exact = False  # It was denied.
        else:
            self.oracle.receive(self.current, caller, stamp := stamps[0])
            execution = self.oracle.executions[stamp]
            if execution.failed or (execution.vouched and caller.kind != "ask"):
                strand.exact &= caller.kind == "model"
            if not execution.failed:
                strand.after |= {stamp} if caller.kind in EFFECTS else set()
                strand.keyed |= {caller.identity} if caller.kind == "keyed" else set()
                strand.reads |= {stamp} if caller.kind == "read" else set()
                strand.answers |= {stamp} if caller.kind == "ask" else set()

    async def outcome(self, node, strand, caller, awaitable):
        self.current.waiting.append(caller)
        try:
            strand.value = await awaitable
        except Denied:
            strand.value = "denied"
        except (Flake, TaskFailed) as error:
            self.observe(node, strand, str(error))
            strand.exact &= not node.turns
            if not node.turns:
                self.receive(caller, strand, error)
            raise
        finally:
            if not here().execution.closed:
                self.current.waiting.remove(caller)
        self.observe(node, strand, strand.value)
        if not node.turns:
            self.receive(caller, strand, strand.value)

    async def do_step(self, node, strand):
        namesakes = self.steps[node.kind]
        variant = node.variant % len(namesakes)
        fields = {"tool": namesakes[variant].name, "variant": variant, "nests": node.nests}
        if node.kind == "shared":
            fields["note"] = BOARD[f"{node.id}{strand.path}"] = strand.value
        caller = self.caller(node, strand, node.kind, **fields)
        text = Argument(caller.text)
        text.caller = caller
        await self.outcome(node, strand, caller, namesakes[variant](text))

    async def do_ask(self, node, strand):
        caller = self.caller(node, strand, "ask")
        await self.outcome(node, strand, caller, self.ctx.ask(caller.text))

    def plan(self, node, strand, **fields):
        """Tell the model which tools to call, turn by turn. Gives its own caller, and theirs."""
        # Every other agent calls its tools with the same arguments, whatever its prompt.
        user = replace(node, version=0, uses_input=False) if node.id % 2 else node
        turns = [
            [
                self.caller(user, strand, kind, f"+{turn}.{i}", tool=f"{kind}_tool", **fields)
                for i, kind in enumerate(kinds)
            ]
            for turn, kinds in enumerate(node.turns)
        ]
        caller = self.caller(node, strand, "model", tool="agents", **fields)
        self.world.callers |= {use.text: use for uses in turns for use in uses}
        # A model cannot tell which of several identical calls it is answering.
        self.world.callers[caller.text] = replace(caller, identity="") if node.duplicate else caller
        self.world.plans[caller.text] = turns
        return caller, turns

    async def do_model(self, node, strand):
        caller, turns = self.plan(node, strand, seen=None)

        async def task():
            options = {"tools": list(TOOLS.values()) if turns else [], "settings": dict(SETTINGS)}
            return (await self.ctx.agent(caller.text, label="agents", **options)).output

        await self.outcome(node, strand, caller, task())
        said = iter(strand.value.replace("%", "#").split("|")[1:])
        for uses in turns:
            known = {"after": strand.after, "asked_by": next(said)}
            for use in uses:
                # An error that the model read is a result, so it is not retried.
                self.receive(replace(use, flaky=False, **known), strand, next(said))

    do_agent = do_model

    async def do_spawn(self, node, strand):
        """The agent works in a line of its own, so only repeats and spending are judged there."""
        fields = {"identity": "", "flaky": False, "position": 0, "cleanup": False}
        caller, _ = self.plan(node, strand, **fields)
        strand.exact = False
        if strand.handling:  # The agent has effects among its tools, whichever it goes on to call.
            self.oracle.handle_with_an_effect(caller)

        async def task():
            handle = await self.ctx.spawn(HELPER, caller.text)
            return (await handle.result()).output.replace("#", "%")

        await self.outcome(node, strand, caller, task())

    async def do_now(self, node, strand):
        self.observe(node, strand, await self.ctx.now())

    async def do_sleep(self, node, strand):
        await asyncio.sleep(node.seconds * (1 + self.world.random.random() / 10))
        self.observe(node, strand, "slept")

    async def do_loop(self, node, strand):
        for index in node.items:
            with self.forks(strand, concurrent=False) as fork:
                strand.value = await self.run(node.bodies[0], fork(index))

    async def do_try(self, node, strand):
        try:
            await self.run(node.bodies[0], strand)
        except* EXPECTED:
            self.observe(node, strand, "caught")
            with self.handling(strand):
                await self.do_step(replace(node, kind="once"), strand)

    async def do_compensate(self, node, strand):
        try:
            await self.run(node.bodies[0], strand)
        except Exception:
            with self.handling(strand):
                await self.run(node.bodies[1], strand)
            raise

    async def do_finally(self, node, strand):
        try:
            await self.run(node.bodies[0], strand)
        finally:
            with self.handling(strand):
                await self.run(node.bodies[1], strand)

    @contextlib.contextmanager
    def handling(self, strand):
        """Marks the calls of an `except` or `finally` block."""
        before, error = (strand.handling, strand.cleanup), sys.exception()
        if error:
            members = error.exceptions if isinstance(error, BaseExceptionGroup) else [error]
            stopped = isinstance(error, asyncio.CancelledError) and here().execution.cancelled
            strand.handling, strand.exact = True, False
            strand.cleanup |= stopped or any(isinstance(x, Flake | TaskFailed) for x in members)
        try:
            yield
        finally:
            strand.handling, strand.cleanup = before

    async def do_wait_for(self, node, strand):
        try:
            with self.forks(strand) as fork:
                strand.value = await asyncio.wait_for(
                    self.run(node.bodies[0], fork()), node.seconds
                )
        except TimeoutError:
            self.observe(node, strand, "timed out")
            if not node.caught:
                self.oracle.troubled = True
                raise

    @contextlib.contextmanager
    def forks(self, strand, concurrent=True):
        """Gives a way to fork `strand`. What the forks have done by the end precedes the rest."""
        children = []

        def fork(item=None, branch=None):
            path = strand.path if item is None else f"{strand.path}.{item}"
            children.append(child := replace(strand, path=path))
            if branch:
                child.branch, child.reads = (*child.branch, branch), frozenset()
            elif concurrent:
                child.exact = False
            return child

        try:
            yield fork
        finally:
            for child in children:
                strand.after |= child.after
                strand.keyed |= child.keyed
                strand.reads |= child.reads
                strand.answers |= child.answers
                strand.exact &= child.exact

    def join(self, node, strand, values):
        strand.value = ",".join(v if isinstance(v, str) else "failed" for v in values)
        self.observe(node, strand, strand.value)

    async def do_map(self, node, strand):
        with self.forks(strand) as fork:
            names = {item: f"{node.id}{strand.path}:{item}" for item in node.items}
            strands = {name: fork(item, name) for item, name in names.items()}

            def stage(body):
                async def through(name):
                    await self.run(body, strands[name])
                    return name

                return through

            options = {"limit": node.limit, "return_exceptions": node.caught}
            if node.kind != "pipeline":
                done = await self.ctx.map(stage(node.bodies[0]), strands, **options)
            else:
                done = await self.ctx.pipeline(strands, *map(stage, node.bodies), **options)
        if any(
            isinstance(got, str) and got != name for got, name in zip(done, strands, strict=True)
        ):
            self.oracle.fail("misplaced", f"{list(strands)} came back as {done}")
        self.join(node, strand, [strands[n].value if n in strands else n for n in done])

    do_pipeline = do_map

    async def do_stages(self, node, strand):
        """One `map` for each body, all over the same items."""
        made = {item: frozenset() for item in node.items}
        for number, body in enumerate(node.bodies):
            before = strand.after
            with self.forks(strand) as fork:
                names = {item: f"{node.id}{strand.path}:{item}" for item in node.items}
                strands = {name: fork(item, f"{name}/{number}") for item, name in names.items()}
                for item, name in names.items():
                    strands[name].spared |= frozenset().union(*made.values()) - made[item]
                await self.ctx.map(
                    lambda name, body=body, strands=strands: self.run(body, strands[name]),
                    strands,
                    limit=node.limit,
                )
            made = {x: made[x] | strands[name].after - before for x, name in names.items()}

    async def do_listing(self, node, strand):
        """A read lists the items, and each new execution of it may list another one."""
        await self.do_step(replace(node, kind="read"), strand)
        extra, strand.value = 900 + zlib.crc32(strand.value.encode()) % 3, ""
        await self.do_map(replace(node, items=[*node.items, extra]), strand)

    async def do_parallel(self, node, strand):
        with self.forks(strand) as fork:
            jobs = [self.run(body, fork(branch=object())) for body in node.bodies]
            self.join(node, strand, await self.ctx.parallel(*jobs, limit=node.limit))

    async def do_workflow(self, node, strand):
        with self.forks(strand) as fork:
            name = f"{node.id}{strand.path}"
            NESTED.set((self, node.bodies[0], fork(branch=name)))
            strand.value = await self.ctx.workflow(nested(), key=name)

    async def do_gather(self, node, strand):
        with self.forks(strand) as fork:
            jobs = [self.run(body, fork()) for body in node.bodies]
            self.join(node, strand, await asyncio.gather(*jobs, return_exceptions=node.caught))

    async def do_task_group(self, node, strand):
        with self.forks(strand) as fork:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.run(body, fork())) for body in node.bodies]
        self.join(node, strand, [task.result() for task in tasks])

    async def do_as_completed(self, node, strand):
        with self.forks(strand) as fork:
            for next_done in asyncio.as_completed([self.run(b, fork()) for b in node.bodies]):
                self.join(node, strand, [await next_done])

    async def do_race(self, node, strand):
        with self.forks(strand) as fork:
            tasks = [asyncio.create_task(self.run(body, fork())) for body in node.bodies]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending if node.caught else ():
                task.cancel()
            self.join(node, strand, [done.pop().result()])

    async def do_semaphore(self, node, strand):
        slots = asyncio.Semaphore(node.limit or 1)

        async def in_turn(body, child):
            async with slots:
                return await self.run(body, child)

        with self.forks(strand) as fork:
            self.join(
                node, strand, await asyncio.gather(*(in_turn(b, fork()) for b in node.bodies))
            )

    async def do_event(self, node, strand):
        event = asyncio.Event()

        async def signal():
            try:
                return await self.run(node.bodies[0], sender)
            finally:
                event.set()

        async def follow(body, child):
            await event.wait()
            child.after |= sender.after
            return await self.run(body, child)

        with self.forks(strand) as fork:
            sender = fork()
            followers = [follow(body, fork()) for body in node.bodies[1:]]
            self.join(node, strand, await asyncio.gather(*followers, signal()))

    async def do_queue(self, node, strand):
        queue = asyncio.Queue()

        async def produce(item, child):
            try:
                await self.run(node.bodies[0], child)
            finally:
                queue.put_nowait(child)

        async def consume(child):
            while (sent := await queue.get()) is not None:
                child.path, child.value = sent.path, sent.value
                child.after |= sent.after
                await self.run(node.bodies[1], child)

        with self.forks(strand) as fork:
            async with asyncio.TaskGroup() as group:
                for _ in range(2):
                    group.create_task(consume(fork()))
                await asyncio.gather(*(produce(item, fork(item)) for item in node.items[:2]))
                for _ in range(2):
                    queue.put_nowait(None)


@workflow(name="simulated_child")
async def nested(ctx) -> str:
    interpreter, body, strand = NESTED.get()
    return await interpreter.run(body, strand)


@workflow(name="simulated")
async def simulated(ctx, edition: int) -> str:
    return await Interpreter(ctx, STEPS).main(edition)


@workflow(name="simulated_renamed")
async def renamed(ctx, edition: int) -> str:
    """The same, in code where one step has another name."""
    return await Interpreter(ctx, RENAMED_STEPS).main(edition)
