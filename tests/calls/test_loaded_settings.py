"""Settings that are loaded at import count, whatever holds them and whatever else is kept there."""

import json
import sys
from pathlib import Path

import pytest

APP = """
import argparse, collections, configparser, dataclasses, functools, json, os, shelve, string, time
import types, weakref
import httpx, pydantic
import config
from onceward import step, workflow

def loaded():
    with open("settings.json") as file: return json.load(file)

def parsed(kind=configparser.ConfigParser):
    parser = kind()
    parser.read_string("[shop]\\nshare = 5%\\nrate = " + loaded()["rate"])
    return parser

def secret(): return pydantic.SecretStr(loaded()["rate"])

class Parser(configparser.ConfigParser): pass

class Settings(pydantic.BaseModel):
    rate: str
    calls: int

@dataclasses.dataclass
class Config:
    rate: str
    calls: int

C = {make}

@step
async def by_name() -> str:
    {change}
    return {read}

def holding(C):
    async def price() -> str:
        {change}
        return {read}
    return step(price)

class Shop:
    def __init__(self): self.C = C
    async def price(self) -> str:
        {own_change}
        return {own_read}

class Defaults:
    C = {make}
    @classmethod
    async def price(self) -> str:
        {own_change}
        return {own_read}

price = {price}

@workflow
async def priced(ctx): return await price()

def reload(): {other}
"""
CONFIG = "import json, pathlib\nLOADED = json.loads(pathlib.Path('settings.json').read_text())"
HOLDERS = {
    "a global": "by_name",
    "a closure": "holding(C)",
    "self": "step(Shop().price)",
    "a class": "step(Defaults.price)",
}
RATE, COUNT = "C['rate']", "C['calls'] += 1"
LIBRARIES = {
    "a parser": ("parsed()", "C.get('shop', 'rate')"),
    "a section": ("parsed()['shop']", RATE),
    "a parser's subclass": ("parsed(Parser)", "C['shop']['rate']"),
    "a parser in a dict": ("dict(ini=parsed())", "C['ini']['shop']['rate']"),
    "a parser in an object": ("types.SimpleNamespace(ini=parsed())", "C.ini['shop']['rate']"),
    "arguments": ("argparse.Namespace(rate=loaded()['rate'])", "C.rate"),
    "a template": ("string.Template(loaded()['rate'])", "C.substitute()"),
    "a chain": ("collections.ChainMap(os.environ, dict(rate=loaded()['rate']))", RATE),
    "a proxy": ("types.MappingProxyType(dict(rate=loaded()['rate']))", RATE),
    "a proxy of a section": ("types.MappingProxyType(parsed()['shop'])", RATE),
    "a list": ("collections.UserList([loaded()['rate']])", "C[0]"),
    "a parser with the environment": ("parsed(lambda: Parser(os.environ))", "C['shop']['rate']"),
    "a secret in a chain": (
        "collections.ChainMap(types.MappingProxyType(dict(a=secret())))",
        "C['a'].get_secret_value()",
    ),
    "pydantic": ("Settings(rate=loaded()['rate'], calls=0)", "C.rate"),
}
COUNTERS = {
    "a key": ("loaded()", RATE, COUNT),
    "a nested key": ("dict(a=loaded())", "C['a']['rate']", "C['a']['calls'] += 1"),
    "an update": ("loaded()", RATE, "C.update(calls=C['calls'] + 1)"),
    "a computed key": ("loaded()", RATE, "C[f'seen {time.time()}'] = 1"),
    "a list with a local name": (
        "dict(loaded(), log=[0] * loaded()['calls'])",
        RATE,
        COUNT + "; log = C['log']; log.append(1)",
    ),
    "a large cache": (
        "dict(a=dict.fromkeys(map(str, range(1997 + loaded()['calls']))), b=loaded())",
        "C['b']['rate']",
        "C['b']['calls'] += 1",
    ),
    "a parser's key": ("parsed()", "C['shop']['rate']", "C['shop']['last'] = 'a'"),
    "a parser that steps set": (
        "parsed(); C.set('shop', 'calls', str(loaded()['calls']))",
        "C['shop']['rate']",
        "C.set('shop', 'calls', '0')",
    ),
    "a chain's key": ("collections.ChainMap({}, loaded())", RATE, COUNT),
    "a long number": ("dict(loaded(), a=10**5000)", RATE, COUNT),
    "a log": ("loaded()", RATE, "C.setdefault('log', []).append(1)"),
    "a cache": ("dict(loaded(), seen=loaded())", RATE, "C['seen'][time.time()] = 1"),
    "a start": ("dict(loaded(), started=time.time())", RATE, COUNT),
    "an attribute": ("Config(**loaded())", "C.rate", "C.calls += 1"),
    "a namespace": ("argparse.Namespace(**loaded())", "C.rate", "C.calls += 1"),
    "a model": ("Settings(**loaded())", "C.rate", "C.calls += 1"),
    "an object in a dict": (
        "dict(rate=loaded()['rate'], a=Config(**loaded()))",
        RATE,
        "C['a'].calls += 1",
    ),
    "a dict in an object": ("Config(loaded(), 0)", "C.rate['rate']", "C.rate['calls'] += 1"),
}
RELOADED = {
    "a reloaded dict": ("loaded()", RATE, "pass", "C.update(loaded())"),
    "a parser that is set": ("parsed()", "C['shop']['rate']", "pass", "C.set('shop', 'a', 'b')"),
}
SETTINGS = LIBRARIES | COUNTERS | RELOADED


@pytest.fixture
def start(load, monkeypatch):
    """Imports the program as a new process would, after earlier ones have saved their calls."""
    processes = []

    def start(rate, make, read, change="pass", other="pass", holder="a global"):
        processes.append(rate)
        monkeypatch.setenv("PROCESS", str(len(processes)))
        Path("settings.json").write_text(json.dumps({"rate": rate, "calls": len(processes)}))
        own = {"own_change": change, "own_read": read}
        own = {name: text.replace("C", "self.C", 1) for name, text in own.items()}
        parts = {"make": make, "read": read, "change": change, "other": other}
        return load(app=APP.format(price=HOLDERS[holder], **parts, **own), config=CONFIG)

    return start


async def check_only_the_rate_counts(start, engine, *case, **options):
    run = await engine.run(start("1", *case, **options)())
    assert (await engine.resume(run)).output == "1"
    start("1", *case, **options)
    assert (await engine.resume(run)).output == "1"
    start("2", *case, **options)
    [gate] = (await engine.resume(run)).gates
    assert (await engine.recover(run, approve=gate)).output == "2"


@pytest.mark.parametrize("case", SETTINGS)
async def test_a_setting_in_a_global_counts(case, start, engine):
    await check_only_the_rate_counts(start, engine, *SETTINGS[case])


@pytest.mark.parametrize("holder", ["a closure", "self", "a class"])
@pytest.mark.parametrize("case", ["a section", "a key", "a proxy", "an attribute"])
async def test_a_setting_that_a_step_holds_counts(case, holder, start, engine):
    await check_only_the_rate_counts(start, engine, *SETTINGS[case], holder=holder)


@pytest.mark.parametrize("name", ["C", "config.LOADED"])
async def test_a_setting_from_another_module_counts(name, start, engine):
    case = "config.LOADED", f"{name}['rate']", f"{name}['calls'] += 1"
    await check_only_the_rate_counts(start, engine, *case)


STORES = {
    "a key under a local name": ("loaded()", "str(C['calls'])", "C[0] = 0; c = C; c['calls'] += 1"),
    "headers": ("httpx.Headers({'a': 'b'})", "C['a']"),
    "a shelf": ("shelve.Shelf({b'a' * loaded()['calls']: b''})", "str(len(C))"),
    "a registry": ("weakref.WeakSet([Parser, Config][1 : loaded()['calls']])", "str(len(C))"),
    "the environment": ("types.MappingProxyType(os.environ)", "C.get('rate', '1')"),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("case", STORES)
async def test_a_store_is_no_setting(case, holder, start, engine):
    run = await engine.run(start("1", *STORES[case], holder=holder)())
    start("1", *STORES[case], holder=holder)
    assert (run.status, (await engine.resume(run)).status) == ("completed", "completed")


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("case", ["a section", "a key"])
async def test_a_toggle_in_the_same_process_is_no_edit(case, holder, start, engine):
    run = await engine.run(start("1", *SETTINGS[case], holder=holder)())
    sys.modules["app"].C["rate"] = sys.modules["app"].Defaults.C["rate"] = "2"
    assert (await engine.resume(run)).output == "1"


async def test_an_option_counts_alike_where_the_environment_has_its_namesake(
    start, engine, monkeypatch
):
    run = await engine.run(start("1", *SETTINGS["a parser"])())
    monkeypatch.setenv("RATE", "1")
    start("1", *SETTINGS["a parser"])
    assert (await engine.resume(run)).status == "completed"
