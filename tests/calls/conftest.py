import importlib
import sys

import pytest

from onceward import Engine
from onceward.testing import ScriptedModel, prompt_of


@pytest.fixture
def model():
    return ScriptedModel(lambda request: prompt_of(request).upper())


@pytest.fixture
async def engine(model):
    async with Engine("memory:", model=model) as engine:
        yield engine


@pytest.fixture
def log():
    """What the steps of a test have done."""
    return []


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes files and imports the one called `app`, as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.chdir(tmp_path)

    def forget():
        for name in ("app", "config", "pricing"):
            sys.modules.pop(name, None)

    def load(**files):
        forget()
        for name, text in files.items():
            (tmp_path / f"{name}.{'txt' if name == 'prompt' else 'py'}").write_text(text)
        importlib.invalidate_caches()
        return importlib.import_module("app").priced

    yield load
    forget()
