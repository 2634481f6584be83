"""Ordinary programs: a `resume` follows their edits, and still crosses no tenant."""

import json
import subprocess
import sys

import pytest

from onceward import Agent, Engine, workflow
from onceward.testing import ScriptedModel

AMBIGUOUS = "workflow.ambiguous"


@pytest.fixture
async def engine():
    async with Engine("memory:", model=ScriptedModel(lambda r: r.instructions)) as engine:
        yield engine


def make(prompt):
    @workflow
    async def note(ctx):
        return prompt

    return note


async def test_a_resume_follows_a_factory_whose_result_took_the_same_variable(engine):
    flow = make("v1")
    one, two = await engine.run(flow()), await engine.run(flow())
    flow = make("v2")
    flow = make("v3")
    assert [(await engine.resume(run)).output for run in (one, two)] == ["v3", "v3"]


async def test_a_resume_follows_what_is_defined_again_further_down(engine):
    poet = Agent("poet", instructions="v1")

    @workflow
    async def verse(ctx, by=poet.instructions):
        return by

    runs = await engine.task(poet, "Hi."), await engine.run(verse())
    poet = Agent("poet", instructions="v2")

    @workflow
    async def verse(ctx, by=poet.instructions):
        return "edited"

    assert [(await engine.resume(run)).output for run in runs] == ["v2", "edited"]


async def test_a_resume_follows_a_cell_that_calls_the_factory_again_but_not_its_loop(engine):
    notebook = {"make": make}
    exec("flow = make('v1')", notebook)
    run = await engine.run(notebook["flow"]())
    exec("flow = make('v2')", notebook)
    assert (await engine.resume(run)).output == "v2"
    exec("for tenant in 'ab': flow = make(tenant)", notebook)
    assert (await engine.resume(run)).output == "v2"


async def test_a_worker_or_another_owner_does_not_follow_a_variable(engine):
    flow = make("acme")
    queued, ended = await engine.start(flow()), await engine.run(flow())
    flow = make("globex")
    await engine.work(until_idle=True)
    assert (await engine.get(queued)).output == "acme"
    assert (await engine.scoped("default", "globex").resume(ended)).output == "acme"


async def test_a_definition_that_has_runs_of_its_own_is_not_an_edit(engine):
    flow = make("acme")
    run = await engine.run(flow())
    flow = make("globex")
    await engine.run(flow())
    assert (await engine.resume(run)).output == "acme"


async def test_neither_a_round_of_a_loop_nor_another_branch_is_an_edit(engine):
    runs = []
    for tenant in ("acme", "globex", "initech"):
        if tenant == "acme":  # noqa: SIM108
            flow = make(tenant)
        else:
            flow = make(tenant.upper())
        runs += [await engine.resume(run) for run in runs[:1]] or [await engine.run(flow())]
    assert [run.output for run in runs] == ["acme"] * 3


async def test_a_branch_that_captures_nothing_is_not_edited_by_one_that_captures_a_tenant(engine):
    def report_for(tenant):
        if tenant is None:

            @workflow
            async def report(ctx):
                return "public"
        else:

            @workflow
            async def report(ctx):
                return tenant

        return report

    run = await engine.start(report_for(None)())
    report_for("globex")
    await engine.work(until_idle=True)
    assert (await engine.get(run)).output == "public"


async def test_a_resume_says_once_that_it_passed_over_a_later_definition(engine, caplog):
    def memo_of(prompt):
        @workflow
        async def memo(ctx):
            return prompt

        return memo

    run = await engine.run(memo_of("v1")())
    memo_of("v1")
    await engine.resume(run)
    assert not caplog.messages
    memo_of("hunter2")
    assert [(await engine.resume(run)).output for _ in range(2)] == ["v1", "v1"]
    [said] = caplog.messages
    assert "workflow=" in said
    assert "hunter2" not in said


PROGRAM = """
import asyncio, sys
from onceward import Agent, Engine, OncewardError, workflow
from onceward.testing import ScriptedModel

def make(word):
    @workflow
    async def flow(ctx):
        return word
    return flow

async def act(flow, action, owner="default"):
    model = ScriptedModel(lambda request: request.instructions)
    async with Engine("sqlite:///runs.db", model=model, owner=owner) as engine:
        try:
            if action == "start":
                return await engine.start(flow(), idempotency_key=sys.argv[1])
            run = (await engine.runs(workflow="flow"))[-1]
            if action == "preview":
                await engine.resume(run, dry_run=True)
                await engine.work(until_idle=True)
            else:
                await getattr(engine, action)(run)
            print((await engine.runs(line=run.line))[0].output)
        except OncewardError as error:
            print(error.code)

async def main(word, *how):
    aide = Agent("aide", instructions=word)

    @workflow
    async def flow(ctx):
        return (await (await ctx.spawn(aide, "Hi.")).result()).output

    await act(flow, *how)

async def handle(word, *how):
    await act(make(word), *how)

async def serve(*given):
    await asyncio.create_task(main(*given))

def view(*given):
    asyncio.run(main(*given))

def cli():
    asyncio.run(main(*sys.argv[1:]))
"""
MAIN = "asyncio.run(main(*sys.argv[1:]))"


def python(folder, *arguments):
    said = subprocess.check_output([sys.executable, *arguments], cwd=folder, text=True, timeout=30)
    return said.strip()


@pytest.mark.parametrize(
    ("ending", "steps", "expected"),
    [
        (MAIN, "one start, two resume", "two"),
        ("cli()", "one start, two recover", "two"),
        (MAIN, "one start, two preview", "None"),
        (MAIN, "acme start, globex resume globex", AMBIGUOUS),
        (MAIN, "acme start, globex start, globex resume", AMBIGUOUS),
        ("asyncio.run(handle(*sys.argv[1:]))", "acme start, globex resume", AMBIGUOUS),
        ("asyncio.run(serve(*sys.argv[1:]))", "acme start, globex resume", AMBIGUOUS),
        ("view(*sys.argv[1:])", "acme start, globex resume", AMBIGUOUS),
    ],
)
def test_a_new_process_takes_what_its_main_made_and_not_a_request(
    tmp_path, ending, steps, expected
):
    (tmp_path / "app.py").write_text(PROGRAM + ending)
    said = [python(tmp_path, "app.py", *step.split()) for step in steps.split(",")]
    assert said[-1] == expected


def test_the_command_follows_an_edited_call_of_a_factory(tmp_path):
    (tmp_path / "app.py").write_text(PROGRAM + "flow = make('one')")
    run = json.loads(python(tmp_path, "-m", "onceward", "run", "app.py", "--json"))["id"]
    (tmp_path / "app.py").write_text(PROGRAM + "flow = make('two')")
    resumed = json.loads(python(tmp_path, "-m", "onceward", "resume", run, "--json"))
    assert resumed["output"] == "two"
