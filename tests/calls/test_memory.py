"""What a step changes in memory is never silently missing after a replay."""

import linecache
import textwrap

import pytest

from onceward import step, workflow

HEAD = """
import asyncio, dataclasses, functools, heapq, io, logging, sqlite3, types
from onceward import step, workflow

class Cart:
    def __init__(self):
        self.items, self.calls, self.cache, self.db, self.page = [], 0, {}, None, None

    @step
    def add(self, item: str) -> None:
        self.calls += 1
        self.items.append(item)

    @step
    def ship(self) -> str:
        return " ".join(self.items)

    @step(effect="read")
    def price(self, item: str) -> int:
        if item not in self.cache:
            self.cache[item] = len(item)
        return self.cache[item]

    @step
    def query(self) -> int:
        if self.db is None:
            self.db = sqlite3.connect(":memory:", check_same_thread=False)
        return self.db.execute("select 1").fetchone()[0]

    @step(effect="read")
    def next_page(self) -> int:
        self.page = self.page + 1 if self.page else 1
        return self.page

    def size(self):
        return len(self.items)

@dataclasses.dataclass
class Notes:
    lines: list
    title: str = ""

def adder(sink):
    @step
    def add(item: str) -> None:
        sink.append(item)
    return add
"""
SENT = "SENT = []\n@step\ndef send(x: str) -> None: SENT.append(x)"
STATE = "STATE = {'calls': 0, 'url': 'u'}\n@step\ndef call() -> None: STATE['calls'] += 1"
NOTEBOOK = """
STATE = {}
def ignore(): return ""
def read(): return STATE.get("word", "")
@step
async def fill() -> None: STATE["word"] = "filled"
@step
async def use() -> str: return helper()
@workflow
async def fills(ctx) -> str:
    await fill()
    await ctx.ask("Go on?")
    return await use()
"""
NESTED = "found = []\n@step\ndef add(x: str) -> None: found.append(x)\n"


def source(top, before, after):
    body = textwrap.indent(f"{before}\nawait ctx.ask('Go on?')\n{after}", "    ")
    return f"{HEAD}\n{top}\n@workflow(name='priced')\nasync def priced(ctx):\n{body}\n"


@pytest.fixture
def through_a_park(load, engine):
    async def run(top, before, after, *, fresh):
        parked = await engine.run(load(app=source(top, before, after))())
        assert parked.status == "parked", parked.error
        if fresh:
            load()
        await engine.answer(parked.gates[0], "yes")
        return await engine.resume(parked)

    return run


MADE_BY_THE_RUN = {
    "a list": ("", f"{NESTED}await add('a')", "return found", "add changed found"),
    "in map": ("", f"{NESTED}await ctx.map(add, 'abcdef')", "return found", "add changed found"),
    "in gather": (
        "",
        f"{NESTED}await asyncio.gather(*map(add, 'abcdef'))",
        "return len(found)",
        "add changed found",
    ),
    "a long list": (
        "",
        "rows = [0] * 500\n@step\ndef mark() -> None: rows[3] = 1\nawait mark()",
        "return sum(rows)",
        "mark changed rows",
    ),
    "nonlocal": (
        "",
        "total = 0\n@step\ndef add() -> None:\n    nonlocal total\n    total += 1\nawait add()",
        "return total",
        "add changed total",
    ),
    "a step that failed": (
        "",
        "seen = set()\n@step\ndef add() -> None:\n    seen.add(1)\n    raise KeyError\n"
        "await asyncio.gather(add(), return_exceptions=True)",
        "return len(seen)",
        "add changed seen",
    ),
    "through a helper": (
        "def put(into): into['a']['n'] = 1",
        "table = {'a': {}}\n@step\ndef fill() -> None: put(table)\nawait fill()",
        "return table",
        "fill changed table",
    ),
    "a buffer": (
        "",
        "out = io.StringIO()\n@step\ndef say() -> None: print('a', file=out)\nawait say()",
        "return out.getvalue()",
        "say changed out",
    ),
    "a factory": ("", "got = []\nawait adder(got)('a')", "return got", "add changed sink"),
    "a partial": (
        "def put(heap, n: int) -> None: heapq.heappush(heap, n)",
        "best = []\nawait step(functools.partial(put, best))(1)",
        "return best",
        "put changed heap",
    ),
    "self": ("", "c = Cart()\nawait c.add('a')", "return c.items", "add changed self."),
    "self, read by a method": ("", "c = Cart()\nawait c.add('a')", "return c.size()", "self."),
    "self, read by a step": ("", "c = Cart()\nawait c.add('a')", "return await c.ship()", "self."),
    "a cursor": ("", "c = Cart()\nawait c.next_page()", "return await c.next_page()", "self.page"),
    "a dataclass": (
        "",
        "n = Notes([])\n@step\ndef name() -> None: n.title = 'a'\nawait name()",
        "return dataclasses.asdict(n)",
        "name changed n.title",
    ),
    "a new attribute": (
        "",
        "n = types.SimpleNamespace()\n@step\ndef name() -> None: n.title = 'a'\nawait name()",
        "return getattr(n, 'title', '')",
        "name changed n.title",
    ),
    "read by another step": (
        "",
        f"{NESTED}@step\ndef count() -> int: return len(found)\nawait add('a')",
        "return await count()",
        "add changed found",
    ),
    "a callback": (
        "def crawl(on_page) -> None: on_page('p')",
        "pages = []\nawait step(functools.partial(crawl, pages.append))()",
        "return pages",
        "crawl changed on_page",
    ),
    "a cache": ("", "c = Cart()\nawait c.price('a')", "return await c.price('a')", "self.cache"),
}
OUTSIDE_AND_READ = {
    "a list": (SENT, "await send('a')", "return SENT", "send changed SENT", ["a"]),
    "by a helper": (f"{SENT}\ndef n(): return len(SENT)", "await send('a')", "return n()", "", 1),
    "by another step": (
        f"{SENT}\n@step\ndef report() -> int: return len(SENT)",
        "await send('a')",
        "return await report()",
        "send changed SENT",
        1,
    ),
    "a token, by another step": (
        "TOKEN = ''\n@step\ndef log_in() -> None:\n    global TOKEN\n    TOKEN = 't'\n"
        "@step\ndef post() -> str: return TOKEN",
        "await log_in()",
        "return await post()",
        "log_in changed TOKEN",
        "t",
    ),
    "a key": (STATE, "await call()", "return STATE['calls']", "call changed STATE", 1),
    "a global": (
        "N = 0\n@step\ndef bump() -> None:\n    global N\n    N += 1",
        "await bump()",
        "return N",
        "bump changed N",
        1,
    ),
    "an attribute": (
        "N = Notes([])\n@step\ndef name() -> None: N.title = 'a'",
        "await name()",
        "return N.title",
        "name changed N.title",
        "a",
    ),
    "a class's": (
        "class Seen: ids = []\n@step\ndef see() -> None: Seen.ids.append(1)",
        "await see()",
        "return Seen.ids",
        "see changed Seen.ids",
        [1],
    ),
}
HARMLESS = {
    "a global log": (SENT, "await send('a')", "await send('b')"),
    "a log of two steps": (
        f"{SENT}\n@step\ndef post() -> None: SENT.append(1)",
        "await send('a')",
        "await post()",
    ),
    "a local of the same name": (
        "sent = []\n@step\ndef send() -> int: sent.append(1); return 1",
        "sent = await send()",
        "assert sent",
    ),
    "an object outside": ("C = Cart()", "await C.add('a')", "await C.add('b')\nawait C.ship()"),
    "a result's attribute": (
        "C = Cart()\n@step\ndef notes() -> Notes: return Notes([])",
        "await C.add('a')\nr = await notes()",
        "assert not hasattr(r, 'x') or r.calls",
    ),
    "a factory's log": ("add = adder([])", "await add('a')", "await add('b')"),
    "a log that is handed over": ("LOG = []", "add = adder(LOG)\nawait add('a')", "await add('b')"),
    "a connection": ("", "c = Cart()\nawait c.query()", "assert await c.query() == 1"),
    "a cache that both use": (
        "TEXTS = {}\ndef text(k):\n    if k not in TEXTS: TEXTS[k] = k * 2\n    return TEXTS[k]\n"
        "@step\ndef say() -> str: return text('a')",
        "await say()",
        "assert text('a') == 'aa'",
    ),
    "a logger": (
        "",
        "log = logging.getLogger('x')\n@step\ndef say() -> None: log.info('a')\nawait say()",
        "log.info('b')",
    ),
    "what the body changes meanwhile": (
        "",
        "done = []\n@step\nasync def wait(n: int) -> int:\n"
        "    await asyncio.sleep(n / 100)\n    return len(done)\n"
        "async def one(n):\n    await wait(n)\n    done.append(n)\nawait ctx.map(one, range(3))",
        "assert len(done) == 3",
    ),
    "a long list that it only reads": (
        "",
        "rows = list(range(500))\n@step\ndef top() -> int: return max(rows)\nawait top()",
        "assert rows",
    ),
}


@pytest.mark.parametrize("case", MADE_BY_THE_RUN)
async def test_a_run_stops_before_it_misses_a_change_to_what_it_made(case, through_a_park):
    *parts, named = MADE_BY_THE_RUN[case]
    run = await through_a_park(*parts, fresh=False)
    assert run.error.code == "step.changed_memory"
    assert named in run.error.message and "return the value" in run.error.message


@pytest.mark.parametrize("case", OUTSIDE_AND_READ)
async def test_a_global_that_other_code_reads_lasts_only_in_its_process(case, through_a_park):
    *parts, named, output = OUTSIDE_AND_READ[case]
    assert (await through_a_park(*parts, fresh=False)).output == output
    run = await through_a_park(*parts, fresh=True)
    assert run.error.code == "step.changed_memory" and named in run.error.message


@pytest.mark.parametrize("case", HARMLESS)
async def test_a_call_that_changed_no_data_of_the_run_is_replayed(case, through_a_park):
    run = await through_a_park(*HARMLESS[case], fresh=True)
    assert (run.status, run.error) == ("completed", None)


async def test_a_global_that_the_body_also_changes_is_missed_in_another_process(through_a_park):
    run = await through_a_park(SENT, "SENT.clear()\nawait send('a')", "return SENT", fresh=True)
    assert run.error.code == "step.changed_memory"


async def test_a_helper_that_is_defined_anew_may_become_a_globals_reader(engine):
    def cells(helper):
        names = {"step": step, "workflow": workflow, "__name__": "cell"}
        exec(compile(NOTEBOOK, file, "exec"), names)
        names["helper"] = names[helper]
        return names

    file = "<notebook>"
    linecache.cache[file] = 0, None, NOTEBOOK.splitlines(True), file
    first = cells("ignore")
    await engine.run(first["fills"]())
    first["helper"] = first["read"]
    first["STATE"].clear()
    parked = await engine.run(first["fills"]())
    await engine.answer(parked.gates[0], "yes")
    run = await engine.recover(parked, workflow=cells("read")["fills"])
    assert run.error.code == "step.changed_memory"


async def test_a_run_that_is_never_replayed_sees_the_change(engine):
    @workflow
    async def flow(ctx) -> int:
        found = []

        @step
        def add(n: int) -> None:
            found.append(n)

        await ctx.map(add, range(20))
        return sum(found)

    assert (await engine.run(flow())).output == 190


async def test_the_mended_run_repeats_no_effect_and_runs_no_cleanup(load, engine, tmp_path):
    top = """
@step
def pay() -> str:
    with open('paid', 'a') as file: file.write('x')
    IDS.append('r1')
    return 'r1'
@step
def refund() -> None: open('refunded', 'w').close()
IDS = []
"""
    before = "try: first = await pay()\nexcept BaseException: await refund(); raise"
    run = await engine.run(load(app=source(top, before, "return IDS"))())
    await engine.answer(run.gates[0], "yes")
    load()
    assert (await engine.resume(run)).error.code == "step.changed_memory"
    load(app=source(top, before, "return [first]"))
    run = await engine.resume(run)
    while run.gates:
        [gate] = run.gates
        await (engine.reuse(gate) if gate.kind == "repeat" else engine.answer(gate, "yes"))
        run = await engine.resume(run)
    assert (run.output, (tmp_path / "paid").read_text()) == (["r1"], "x")
    assert not (tmp_path / "refunded").exists()
