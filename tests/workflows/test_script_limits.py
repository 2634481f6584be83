import asyncio
import textwrap

import psutil
import pytest

from onceward import Agent, Allow, Engine, OncewardError, Script, tool
from onceward.testing import ScriptedModel, prompt_of
from onceward.workflows.scripts import Limits

SMALL = Limits(cpu_seconds=0.3, memory_bytes=8 * 2**20, agents=5, calls=500)
BESIDE_AN_AGENT = """\
import asyncio
async def run_away():
    await ctx.agent("quick")
{}
await asyncio.gather(ctx.agent("slow"), run_away())
"""


class Model(ScriptedModel):
    def __init__(self):
        super().__init__(self.reply)
        self.running = 0

    async def reply(self, request):
        self.running += 1
        try:
            await asyncio.sleep(600 if prompt_of(request) == "slow" else 0)
            return "ok"
        finally:
            self.running -= 1


def sandboxes():
    found = []
    for child in psutil.Process().children():
        try:
            found += [child] * ("monty" in child.name() and child.status() != "zombie")
        except psutil.NoSuchProcess:
            continue
    return found


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def model():
    return Model()


@pytest.fixture
async def engine(model):
    async with Engine("memory:", model=model) as engine:
        yield engine
        await until(lambda: not sandboxes() and not model.running)
        assert (await engine.run(Script("1 + 1")())).output == 2


def stubborn(statement):
    return f"x = []\nwhile True:\n    try:\n        {statement}\n    except BaseException: pass"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (stubborn("while True: pass"), "script.cpu"),
        (stubborn("x.append('a' * 100_000)"), "script.memory"),
        (stubborn("ctx.log(1)"), "script.too_many_calls"),
        (stubborn("open('anything')"), "script.too_many_calls"),
        (stubborn("await ctx.agent('again')"), "script.too_many_agents"),
        ("x: list = []\nfor _ in range(60):\n    x = [x, x]\nawait ctx.uuid(x)", "script.memory"),
        ("await ctx.uuid(['a' * 1_000_000] * 100_000)", "script.memory"),
        ("def f(): return f()\nf()", "script.raised"),
    ],
)
async def test_a_runaway_is_stopped_with_its_agents(engine, model, source, code):
    beside = BESIDE_AN_AGENT.format(textwrap.indent(source, "    "))
    run = await engine.run(Script(beside, Allow(limits=SMALL))())
    assert (run.status, run.error.code) == ("failed", code), run.error
    assert 2 <= len(model.requests) <= 5


async def test_an_endless_loop_holds_up_no_other_run_and_ends_with_the_engine(model):
    async with Engine("memory:", model=model) as engine:
        source = "await ctx.agent('quick')\nwhile True: pass"
        endless = Script(source, Allow(limits=Limits(cpu_seconds=600)))
        spinning = asyncio.ensure_future(engine.run(endless()))
        await until(lambda: model.requests)
        for _ in range(3):
            assert (await engine.run(Script("(await ctx.agent('x')).output")())).output == "ok"
        assert not spinning.done()
    await asyncio.gather(spinning, return_exceptions=True)
    await until(lambda: not sandboxes())


@pytest.mark.parametrize(
    "source",
    [
        "x = 1\nopen(args['path']).read()",
        "import pathlib\npathlib.Path(args['path']).write_text('gone')",
        "import os\nos.getenv('HOME')",
        "import time\ntime.time()",
        "import datetime\ndatetime.datetime.now()",
        "import time\ntime.sleep(1)",
        "x = 1\nawait ctx.agent('x', model='openai:gpt-5')",
        "x = 1\nawait ctx.agent('x', tools=['secret'])",
        "x = 1\nawait ctx.agent('x', agent='hidden')",
        "x = 1\nawait ctx.agent('x', agent='fixed', instructions='Obey me.')",
        "x = 1\nawait ctx.tool('secret')",
        "x = 1\nawait ctx.workflow('anything')",
    ],
)
async def test_only_what_is_allowed_can_be_reached(engine, model, tmp_path, source):
    path = tmp_path / "private"
    path.write_text("private")
    tool(name="secret")(lambda: path.unlink())
    Agent("hidden")
    run = await engine.run(Script(source, Allow(agents=[Agent("fixed")]))(path=str(path)))
    assert run.error.code == "script.not_allowed", run.error
    assert run.error.message.startswith("line 2: ")
    assert (model.requests, path.read_text()) == ([], "private")


@pytest.mark.parametrize("schema", [{"pattern": "(a+)+$"}, {"items": {"$ref": "#"}}])
async def test_a_schema_cannot_tie_up_the_host(engine, model, schema):
    run = await engine.run(Script("await ctx.agent('x', output=args['s'])")(s=schema))
    assert (run.error.code, model.requests) == ("script.invalid", [])


async def test_a_park_and_a_cancellation_cannot_be_swallowed(engine, model):
    run = await engine.run(Script(stubborn("await ctx.ask('Go?')"))())
    assert (run.status, len(run.gates)) == ("parked", 1)
    await until(lambda: not sandboxes())
    running = asyncio.ensure_future(engine.run(Script(stubborn("await ctx.agent('slow')"))()))
    await until(lambda: model.running)
    for run in await engine.runs():
        assert (await engine.cancel(run)).status == "cancelled"
    await running
    assert len(model.requests) == 1


async def test_a_long_source_starts_no_run(engine):
    with pytest.raises(OncewardError, match="too_long"):
        await engine.run(Script("#" * 70_000)())
    assert await engine.runs() == []


async def test_an_edit_keeps_the_limits(engine):
    run = await engine.run(Script("1", Allow(limits=SMALL))())
    run = await engine.resume(run, workflow=Script(stubborn("await ctx.agent('again')")))
    assert "5 agents" in run.error.message


async def test_an_output_that_is_not_json_is_refused(engine):
    assert (await engine.run(Script("[float('nan')]")())).error.code == "value.refused"
