"""An edit to anything that a step names makes it stale, and no other edit does."""

import textwrap

import pytest

HEAD = "from onceward import step, workflow\n"
FLOW = """
@step(effect="read")
def price() -> str:
    {body}

@workflow(name="priced")
async def priced(ctx) -> str:
    return await price()
"""


def program(top, body, config, value):
    text = HEAD + textwrap.dedent(top) + FLOW.format(body=body)
    files = {"app": text, "config": config, "prompt": "VALUE"}
    return {name: text.replace("VALUE", value) for name, text in files.items()}


EDITS = {
    "a constant": ("RATE = VALUE", "return str(RATE)", "", "RATE"),
    "an imported constant": ("from config import RATE", "return str(RATE)", "RATE = VALUE", "RATE"),
    "an alias": ("from config import RATE as R", "return str(R)", "RATE = VALUE", "R"),
    "a module's constant": ("import config", "return str(config.RATE)", "RATE = VALUE", "RATE"),
    "getattr": ("import config", "return str(getattr(config, 'RATE'))", "RATE = VALUE", "RATE"),
    "an import inside": ("", "from config import RATE; return str(RATE)", "RATE = VALUE", "RATE"),
    "a derived constant": ("BASE = VALUE\nRATE = BASE * 2", "return str(RATE)", "", "RATE"),
    "a tuple assignment": ("LOW, RATE = 0, VALUE", "return str(RATE)", "", "RATE"),
    "an item": ("RATES = {}\nRATES['vat'] = VALUE", "return str(RATES['vat'])", "", "RATES"),
    "an update": ("RATES = {}\nRATES.update(vat=VALUE)", "return str(RATES)", "", "RATES"),
    "an imported dict": (
        "from config import RATES",
        "return str(RATES)",
        "RATES = {1: VALUE}",
        "RATES",
    ),
    "a class attribute": ("class Tax:\n    rate = VALUE", "return str(Tax.rate)", "", "Tax.rate"),
    "a dataclass default": (
        "import dataclasses\n@dataclasses.dataclass\nclass Tax:\n    rate: int = VALUE",
        "return str(Tax().rate)",
        "",
        "Tax.rate",
    ),
    "a model's default": (
        "import pydantic\nclass Tax(pydantic.BaseModel):\n    rate: int = VALUE",
        "return str(Tax().rate)",
        "",
        "Tax.rate",
    ),
    "an enum": (
        "import enum\nclass Tax(enum.Enum):\n    VAT = VALUE",
        "return str(Tax.VAT.value)",
        "",
        "Tax.VAT",
    ),
    "an instance": (
        "from config import tax",
        "return str(tax.rate)",
        "class Tax:\n    def __init__(self, rate): self.rate = rate\ntax = Tax(VALUE)",
        "tax",
    ),
    "a file read at import": ("PROMPT = open('prompt.txt').read()", "return PROMPT", "", "PROMPT"),
    "a parsed file": (
        "import json\nRATES = json.loads('[' + open('prompt.txt').read() + ']')",
        "return str(RATES)",
        "",
        "RATES",
    ),
    "a template": (
        "import string\nPROMPT = string.Template(open('prompt.txt').read())",
        "return PROMPT.substitute()",
        "",
        "PROMPT",
    ),
    "a table that a function fills": (
        "from config import RATES",
        "return str(RATES)",
        "RATES = {}\ndef fill(): RATES['vat'] = VALUE\nfill()",
        "code",
    ),
    "an object that a function fills": (
        "class Settings: pass\nTAX = Settings()\ndef configure(): TAX.rate = VALUE\nconfigure()",
        "return str(TAX.rate)",
        "",
        "code",
    ),
    "a file that a function loads": (
        "RATES = []\ndef load(): RATES.append(open('prompt.txt').read())\nload()",
        "return str(RATES)",
        "",
        "RATES",
    ),
    "a nested class": (
        "class Tax:\n    class Eu:\n        rate = VALUE",
        "return str(Tax.Eu.rate)",
        "",
        "Eu.rate",
    ),
    "a helper's constant": (
        "from config import rate",
        "return str(rate())",
        "RATE = VALUE\ndef rate(): return RATE",
        "RATE",
    ),
    "a helper": ("import config", "return str(config.rate())", "def rate(): return VALUE", "code"),
    "a cached helper": (
        "import functools\n@functools.cache\ndef rate(): return VALUE",
        "return str(rate())",
        "",
        "code",
    ),
    "a function's attribute": (
        "def rate(): return rate.limit\nrate.limit = VALUE",
        "return str(rate())",
        "",
        "rate.limit",
    ),
    "a function's list": (
        "from config import rate",
        "return str(rate.steps)",
        "def rate(): ...\nrate.steps = [VALUE]",
        "rate.steps",
    ),
    "a step's attribute": (
        "@step\ndef other(): ...\nother.limit = VALUE",
        "return str(other.limit)",
        "",
        "other.limit",
    ),
    "a docstring": ("def rate(): 'VALUE'", "return rate.__doc__", "", "rate.__doc__"),
    "its own docstring": ("", "'VALUE'; return price.__doc__", "", "price.__doc__"),
    "a module's docstring": ("import config", "return config.__doc__", "'VALUE'", "__doc__"),
    "a class's docstring": (
        "import inspect\nclass Tax: 'VALUE'\ndef text(x): return inspect.getdoc(x)",
        "return text(Tax)",
        "",
        "Tax.__doc__",
    ),
    "a docstring in a table": (
        "def rate(): 'VALUE'\nTEXTS = [rate.__doc__]",
        "return TEXTS[0]",
        "",
        "rate.__doc__",
    ),
    **{
        f"a loaded attribute, in {use}": (
            "import dataclasses\n@dataclasses.dataclass\nclass Tax:\n    rate: str\n"
            "    def show(me): return repr(me)\n"
            "class Bill:\n    def __init__(self): self.total = TAX.rate\n"
            "TAX = Tax(open('prompt.txt').read())\nCOPY = [TAX.rate]",
            f"return str({use})",
            "",
            "TAX.rate",
        )
        for use in ("TAX.rate", "TAX", "TAX.show()", "Bill().total", "COPY", "vars(TAX)")
    },
    "a table of helpers": (
        "from config import TABLE",
        "return str(TABLE['vat']())",
        "def vat(): return VALUE\nTABLE = {'vat': vat}",
        "code",
    ),
    "an inherited method": (
        "from config import Base\nclass Tax(Base): pass",
        "return str(Tax().rate())",
        "class Base:\n    def rate(self): return VALUE",
        "code",
    ),
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("edit", EDITS)
async def test_it_is_stale_after_an_edit_to(edit, load, engine):
    *parts, named = EDITS[edit]
    run = await engine.run(load(**program(*parts, "7001"))())
    load(**program(*parts, "7001"))
    assert (await engine.resume(run, dry_run=True)).live == []
    expected = (await engine.run(load(**program(*parts, "8002"))())).output
    assert named in (await engine.resume(run, dry_run=True)).live[0].why
    assert (await engine.resume(run)).output == expected != run.output


async def test_a_constant_is_stored_only_as_a_digest(load, engine):
    run = await engine.run(load(**program("KEY = 'VALUE'", "return str(len(KEY))", "", "s3cret"))())
    assert run.output == "6"
    assert "s3cret" not in "".join([line async for line in engine.export()])


async def test_an_edit_that_it_does_not_name_changes_nothing(load, engine):
    parts = "import config", "return str(config.RATE)", "RATE = 1\nOTHER = VALUE"
    run = await engine.run(load(**program(*parts, "1"))())
    load(**program(*parts, "2"))
    assert (await engine.resume(run, dry_run=True)).live == []


async def test_a_docstring_that_nothing_reads_changes_nothing(load, engine):
    parts = "def a(): 'text'\ndef b(): 'VALUE'", "b(); return a.__doc__", ""
    run = await engine.run(load(**program(*parts, "1"))())
    load(**program(*parts, "2"))
    assert (await engine.resume(run, dry_run=True)).live == []


async def test_moving_a_step_to_another_module_changes_nothing(load, engine):
    before = program("RATE = 3", "return str(RATE)", "", "")["app"]
    run = await engine.run(load(app=before)())
    steps, _, flow = before.partition("@workflow")
    load(app=f"{HEAD}from pricing import price\n@workflow{flow}", pricing=steps)
    assert (await engine.resume(run, dry_run=True)).live == []


async def test_a_new_field_of_its_result_changes_nothing(load, engine):
    def with_fields(fields):
        top = f"import dataclasses\n@dataclasses.dataclass\nclass Stock: {fields}"
        return program(top, "return Stock(3)", "", "")["app"].replace("-> str", "-> Stock")

    run = await engine.run(load(app=with_fields("count: int"))())
    load(app=with_fields("count: int; unit: str = 'kg'"))
    assert (await engine.resume(run, dry_run=True)).live == []


async def test_a_step_never_gets_the_record_of_a_namesake_in_another_module(load, engine):
    def region(rate):
        return f"{HEAD}@step(effect='read')\ndef price() -> int: return {rate}"

    def app(order):
        calls = ", ".join(f"await {name}.price()" for name in order)
        flow = f"@workflow\nasync def priced(ctx) -> list[int]: return [{calls}]"
        return f"{HEAD}import config, pricing\n{flow}"

    run = await engine.run(
        load(app=app(["config", "pricing"]), config=region(1), pricing=region(2))()
    )
    load(app=app(["pricing", "config"]))
    assert (run.output, (await engine.resume(run)).output) == ([1, 2], [2, 1])


async def test_a_renamed_once_step_waits_at_a_gate(load, engine, tmp_path):
    text = FLOW.format(body="return str(open('charges', 'a', 1).write('x\\n'))")
    text = HEAD + text.replace('(effect="read")', "")
    run = await engine.run(load(app=text)())
    load(app=text.replace("price()", "charge()"))
    [gate] = (await engine.resume(run)).gates
    assert (gate.kind, gate.tool, gate.earlier.tool) == ("repeat", "charge", "price")
    await engine.reuse(gate)
    assert (await engine.resume(run)).status == "completed"
    assert (tmp_path / "charges").read_text() == "x\n"


async def test_a_setting_from_the_environment_counts_inside_a_dict(load, engine, monkeypatch):
    files = program("import os\nSITE = {1: os.environ['REGION']}", "return SITE[1]", "", "")
    monkeypatch.setenv("REGION", "eu")
    run = await engine.run(load(**files)())
    monkeypatch.setenv("REGION", "us")
    load(**files)
    assert (await engine.resume(run)).output == "us"


@pytest.mark.parametrize(("body", "gates"), [("pass", []), ("int()", ["repeat"])])
async def test_an_edit_of_once_per_repeats_nothing(body, gates, load, engine):
    def app(key, body):
        text = FLOW.format(body=f"{body}; return str(id(step))")
        return HEAD + text.replace('effect="read"', f"once_per=lambda: {key!r}")

    run = await engine.run(load(app=app("17", "pass"))())
    load(app=app("order-17", body))
    run = await engine.resume(run)
    assert [gate.kind for gate in run.gates] == gates
    assert "result" not in [event.type for event in (await engine.report(run)).events]


@pytest.mark.parametrize("marker", ["Depends", "onceward.Depends"])
async def test_an_edit_to_a_provider_makes_no_step_stale(marker, load, engine):
    def app(timeout):
        top = f"import onceward\nfrom onceward import Depends\ndef client(): return {timeout}"
        flow = FLOW.format(body="return str(timeout)")
        return HEAD + top + flow.replace("def price()", f"def price(timeout={marker}(client))")

    run = await engine.run(load(app=app(10))())
    assert run.output == "10"
    load(app=app(30))
    assert (await engine.resume(run, dry_run=True)).live == []
