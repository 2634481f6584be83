"""docs/reference/ names everything public in the source, and no error code that is gone."""

import ast
import importlib
import inspect
import re
from pathlib import Path
from typing import get_args

import msgspec
import pytest

import onceward
from onceward import Context, Engine, records
from onceward.engine.agents import Agents
from onceward.engine.schedules import Schedules
from onceward.engine.sessions import Sessions

FOLDER = Path(__file__).parent.parent / "docs/reference"
PAGE = "".join((FOLDER / name).read_text(encoding="utf-8") for name in ("api.md", "errors.md"))
CODE = r"[a-z]+\.[a-z_]+"
TAKES_A_CODE = re.compile(r"Error$|^(Failure|OverLimit)$|^super\(\)\.__init__$|out\.error$")
# These start like the codes of a family, and name a file, a module or a webhook.
NOT_CODES = {"config.json", "engine.blocking", "gate.opened", "script.py", "store.db"}
# What fills the gap in each code that is built with an f-string.
FILLERS = {
    "{}.ambiguous": "run gate",
    "{}.not_found": "run gate",
    "{}.invalid": "scope owner session",
    "model.{}": "auth bad_request context_overflow not_found overloaded quota rate_limited server",
    "request.{}": "not_found method_not_allowed",
    "store.{}": "damaged failed full read_only refused",
    "workspace.{}": "io not_found",
}


def section(title):
    """The text under a heading, up to the next one of its level or above."""
    heading = re.search(rf"^(#+) {re.escape(title)}\n", PAGE, re.MULTILINE)
    return re.split(rf"\n#{{1,{len(heading[1])}}} ", PAGE[heading.end() :])[0]


def listed(title):
    """The names in the first column of a section's tables."""
    cells = re.findall(r"^\| (.*?) \|", section(title), re.MULTILINE)
    return set(re.findall(r"`([\w.]+)[^`]*`", " ".join(cells)))


def methods(kind):
    return {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"}


def texts(nodes, pattern):
    values = (node.value for node in nodes if isinstance(node, ast.Constant))
    return {value for value in values if isinstance(value, str) and re.fullmatch(pattern, value)}


@pytest.fixture(scope="module")
def nodes():
    files = Path(onceward.__file__).parent.rglob("*.py")
    return [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]


@pytest.fixture(scope="module")
def codes(nodes):
    calls = [node for node in nodes if isinstance(node, ast.Call) and node.args]
    firsts = [call.args[0] for call in calls if TAKES_A_CODE.search(ast.unparse(call.func))]
    found = texts((part for first in firsts for part in ast.walk(first)), CODE)
    shapes = {
        "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in first.values)
        for first in firsts
        if isinstance(first, ast.JoinedStr)
    }
    built = {shape for shape in shapes if re.fullmatch(CODE, shape.format(*"x" * 20))}
    assert built == FILLERS.keys()
    found |= {shape.format(word) for shape in built for word in FILLERS[shape].split()}
    # A code may also be chosen first and raised later.
    families = "|".join({code.partition(".")[0] for code in found})
    return found | texts(nodes, rf"({families})\.[a-z_]+") - NOT_CODES


@pytest.mark.parametrize("package", ["", ".testing", ".toolsets", ".server"])
def test_every_public_name_is_listed(package):
    module = importlib.import_module(f"onceward{package}")
    assert set(module.__all__) - listed(f"`{module.__name__}`") == set()
    assert [name for name in listed(f"`{module.__name__}`") if not hasattr(module, name)] == []


def test_the_options_and_methods_of_the_engine_are_listed():
    names = methods(Engine) | set(inspect.signature(Engine).parameters)
    names |= {f"agents.{name}" for name in methods(Agents)}
    names |= {f"sessions.{name}" for name in methods(Sessions)}
    names |= {f"schedules.{name}" for name in methods(Schedules)}
    assert listed("Engine") == names


def test_the_methods_of_the_context_are_listed():
    assert listed("Context") == methods(Context)


def test_every_field_of_a_record_is_listed():
    public = [*vars(records).values(), *(getattr(onceward, name) for name in onceward.__all__)]
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*)", section("Records"), re.MULTILINE))
    missing = {
        f"{kind.__name__}.{field}"
        for kind in public
        if isinstance(kind, type) and issubclass(kind, msgspec.Struct)
        for field in kind.__struct_fields__
        if f"`{field}`" not in rows.get(kind.__name__, "")
    }
    assert missing == set()


def test_the_statuses_are_listed():
    assert listed("Statuses") == set(get_args(records.Status))


def test_every_error_code_is_listed(codes):
    assert codes - listed("Error codes") == set()


def test_every_listed_error_code_exists(codes):
    assert listed("Error codes") - codes == set()


def test_every_variable_of_ours_or_of_a_provider_is_listed(nodes):
    variables = texts(nodes, r"(ONCEWARD|OPENAI|ANTHROPIC)_[A-Z_]+")
    assert variables - listed("Environment variables") == set()
