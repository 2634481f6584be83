"""An edit, or a change in the world, asks only about the effects that it touches."""

import pytest

from onceward import step, workflow


@pytest.mark.parametrize(
    ("options", "gates"),
    [({}, 3), ({"effect": "idempotent"}, 0), ({"once_per": lambda name, value: (name, value)}, 0)],
)
async def test_a_nightly_job_pays_and_asks_only_for_what_changed(
    options, gates, engine, model, log
):
    documents = {}

    def change(**texts):
        documents.update(texts)

    @step(effect="read")
    async def names() -> list[str]:
        return sorted(documents)

    @step(effect="read")
    async def read(name: str) -> str:
        return documents[name]

    @step(**options)
    async def write(name: str, value: str) -> None:
        log.append(name)

    @workflow
    async def nightly(ctx) -> None:
        async def one(name):
            await write(name, (await ctx.agent(await read(name))).output)

        await ctx.map(one, await names(), limit=2)

    change(**{f"d{n}": f"text {n}" for n in range(40)})
    run = await engine.run(nightly())
    change(d3="x", d17="y", d31="z", a="new", e="newer")
    log.clear()
    run = await engine.resume(run, recheck=True)
    assert (len(run.gates), len(model.requests)) == (gates, 45)
    assert all(gate.earlier.differs[0] == "arguments" for gate in run.gates)
    await engine.decide_all(run.gates, "approve")
    assert (await engine.resume(run)).status == "completed"
    assert (await engine.resume(run, recheck=True)).status == "completed"
    assert (sorted(log), len(model.requests)) == (["a", "d17", "d3", "d31", "e"], 45)


async def test_a_reworded_stage_gates_no_unchanged_call_after_it(engine, log):
    @step
    async def publish(title: str) -> None:
        log.append(title)

    @workflow
    async def flow(ctx, prompt: str) -> None:
        await ctx.agent(prompt)
        await publish("the same")

    run = await engine.resume(await engine.run(flow("a")), args={"prompt": "b"})
    assert (run.status, log) == ("completed", ["the same"])


async def test_branches_at_gates_let_the_others_start(engine):
    @workflow
    async def flow(ctx) -> list[str]:
        return await ctx.map(ctx.ask, "abcde", limit=2)

    assert len((await engine.run(flow())).gates) == 5


SENT = []


def send(name: str) -> None:
    SENT.append(name)


CHANNELS = {"mail": step(send)}


async def test_a_table_of_steps_shares_none_of_their_variables_with_the_body(engine):
    @workflow
    async def flow(ctx, prompt: str) -> None:
        await ctx.agent(prompt)
        await CHANNELS["mail"]("ada")

    run = await engine.resume(await engine.run(flow("a")), args={"prompt": "b"})
    assert (run.status, SENT) == ("completed", ["ada"])


async def test_a_read_that_comes_out_the_same_is_not_stored_again(engine, log):
    @step(effect="read")
    def read(n: int) -> dict:
        log.append(n)
        keys = "ab" if n or len(log) <= 50 else "ba"
        return dict.fromkeys(keys, "the text")

    @workflow
    async def flow(ctx) -> str:
        return "".join((await ctx.map(read, range(50)))[0])

    run = await engine.resume(await engine.run(flow()), recheck=True)
    assert (run.output, (await engine.resume(run)).output, len(log)) == ("ba", "ba", 100)
    assert sum(['"the text"' in line async for line in engine.export()]) == 51


PROGRAM = """
import time, uuid
from onceward import step, workflow
SENT, STARTED = [], time.time()

class Client:
    def __init__(self): self.session = uuid.uuid4()
    @step
    def trace(self) -> str: return str(self.session)

CLIENT = Client()

@step
def uptime() -> float: return time.time() - STARTED

def post() -> None: SENT.append(1)
def factory():
    count = []
    @step
    def send() -> None:
        SENT.append(1)
        count.append(1)
    return {"send": send, "post": step(post)}
STEPS = factory()

@workflow(name="priced")
async def priced(ctx) -> None:
    await ctx.agent("PROMPT")
    await CALL()
"""


@pytest.mark.parametrize("call", ["STEPS['send']", "STEPS['post']"])
async def test_steps_from_a_factory_open_no_gate_in_another_process(call, load, engine):
    run = await engine.run(load(app=PROGRAM.replace("CALL", call))())
    load(app=PROGRAM.replace("CALL", call).replace("PROMPT", "reworded"))
    assert (await engine.resume(run)).status == "completed"


@pytest.mark.parametrize(
    ("call", "name"), [("CLIENT.trace", "self.session"), ("uptime", "STARTED")]
)
async def test_a_gate_names_the_value_that_differs_in_each_process(call, name, load, engine):
    run = await engine.run(load(app=PROGRAM.replace("CALL", call))())
    load()
    [gate] = (await engine.resume(run)).gates
    assert name in gate.message and "Depends" in gate.message
