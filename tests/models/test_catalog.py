import subprocess
import sys

import pytest

from onceward.errors import OncewardError
from onceward.models.config import Config, Endpoint, Price, load_config
from onceward.models.protocol import Reply, Text
from onceward.records import Usage
from onceward.testing.scripted import ScriptedModel
from tests.support.provider import KEY
from tests.support.requests import ask

SETTINGS = """
store = "sqlite:///data/runs.db"
model = "smart"
[tiers]
smart = "lab:big"
[endpoints.lab]
base_url = "http://127.0.0.1:8000/v1"
[prices."lab:big"]
input = 1
output = 2.5
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_the_nearest_settings_are_found_from_below(tmp_path, encoding, newline):
    (tmp_path / "onceward.toml").write_text(SETTINGS, encoding, newline=newline)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/pyproject.toml").write_text('[project]\ndependencies = ["onceward"]')
    config = load_config(tmp_path / "sub")
    assert config.store == f"sqlite:///{tmp_path}/data/runs.db"
    assert (config.model, config.prices) == ("smart", {"lab:big": Price(1, 2.5)})
    (tmp_path / "sub/pyproject.toml").write_text('[tool.onceward]\nstore = "memory:"')
    assert load_config(tmp_path / "sub") == Config(store="memory:")


@pytest.mark.parametrize(
    ("store", "anchored"),
    [
        ("sqlite:///runs.db", "sqlite:///{}/50%2525%3F/runs.db"),
        ("sqlite:////var/runs.db", "sqlite:////var/runs.db"),
        ("file:runs?fsync=off", "file://{}/50%2525%3F/runs?fsync=off"),
        ("file:///var/runs", "file:///var/runs"),
        ("postgresql://db/runs", "postgresql://db/runs"),
    ],
)
def test_only_a_relative_store_is_taken_from_the_folder(tmp_path, store, anchored):
    folder = tmp_path / "50%25?"
    folder.mkdir()
    (folder / "onceward.toml").write_text(f'store = "{store}"')
    assert load_config(folder).store == anchored.format(tmp_path)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ('modle = "x"', "Did you mean 'model'"),
        ('[endpoints.a]\nbaseurl = "x"', "Did you mean 'base_url'"),
        ('[endpoints.a]\napi_key = "sk-secret"', "environment variable"),
        ('[endpoints.a]\napi_key_env = "sk-secret"', "api_key_env"),
        ("[prices.a]\ninput = -1\noutput = 1", ">= 0"),
        ("[prices.a]\ninput = nan\noutput = 1", "input"),
        ("model = openai", "line 1"),
        ('[aliases]\na = "x:y"\n[tiers]\na = "x:z"', "both"),
    ],
)
def test_bad_settings_say_what_is_wrong(tmp_path, text, told):
    (tmp_path / "onceward.toml").write_text(text)
    with pytest.raises(OncewardError, match=told) as raised:
        load_config(tmp_path)
    assert "onceward.toml" in str(raised.value) and "sk-secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("word", "told"),
    [
        ("antropic:claude", "Did you mean 'anthropic'"),
        ("OpenAI:gpt-5", "Did you mean 'openai'"),
        ("reviwer", "Did you mean 'reviewer'"),
        ("gpt-5", "provider:name"),
        ("openai:", "provider:name"),
        ("fast", r"\[tiers\]"),
        ("a", "a -> b -> a"),
        (3, "found int"),
    ],
)
async def test_a_wrong_word_is_refused_with_a_hint(bind, word, told):
    with pytest.raises(OncewardError, match=told):
        bind(word, aliases={"reviewer": "openai:gpt-5", "a": "b", "b": "a"})


@pytest.mark.parametrize("word", ["openai", "openai-chat", "anthropic", "deepseek"])
async def test_a_missing_key_is_named_before_anything_is_sent(bind, monkeypatch, word):
    prefix = word.partition("-")[0].upper()
    for name in ("API_KEY", "BASE_URL", "AUTH_TOKEN"):
        monkeypatch.delenv(f"{prefix}_{name}", raising=False)
    with pytest.raises(OncewardError, match=f"{prefix}_API_KEY.*missing_key"):
        bind(f"{word}:x").check()


async def test_a_base_url_without_a_scheme_is_refused(bind, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost:8000")
    with pytest.raises(OncewardError, match="OPENAI_BASE_URL"):
        bind("openai-chat:x").check()


async def test_an_endpoint_gets_only_its_own_key(provider, bind, monkeypatch):
    monkeypatch.setenv("LAB_KEY", f"{KEY}\n")
    url = f"{provider.url}/v1"
    endpoints = {"lab": Endpoint(url, api_key_env="LAB_KEY"), "stranger": Endpoint(url)}
    model = bind("smart", endpoints=endpoints, tiers={"smart": "lab:big:latest"})
    assert (await model.complete(ask())).usage.unpriced == 1
    assert (model.id, provider.bodies[0]["model"]) == ("lab:big:latest", "big:latest")
    with pytest.raises(OncewardError, match="401"):
        await bind("stranger:x", endpoints=endpoints).complete(ask())


async def test_an_endpoint_gets_no_header_meant_for_another_provider(provider, bind, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway-Key: hunter2")
    monkeypatch.setenv("OPENAI_ORG_ID", "org-hunter2")
    endpoints = {"other": Endpoint(f"{provider.url}/v1", api_key_env="OTHER_KEY")}
    await bind("other:m", endpoints=endpoints).complete(ask())
    assert provider.headers and "hunter2" not in str(provider.headers)


async def test_anthropic_takes_a_bearer_token(provider, bind, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    await bind("anthropic:x").complete(ask())
    assert provider.headers[0]["authorization"] == f"Bearer {KEY}"


async def test_cached_tokens_are_priced_apart(bind):
    reply = Reply((Text("hi"),), usage=Usage(1, 100_000, 1000, 60_000, 10_000))
    expected = (30_000 * 3 + 60_000 * 0.3 + 10_000 * 3.75 + 1000 * 15) / 1e6
    for options in ({"id": "anthropic:claude-sonnet-4-5"}, {"price": Price(3, 15, 0.3, 3.75)}):
        model = bind(ScriptedModel([reply], **options))
        assert (await model.complete(ask())).usage.usd == pytest.approx(expected)
        assert model.ceiling(100_000, 1000) == pytest.approx(0.375 + 0.015)


async def test_the_ceiling_covers_fallbacks(bind):
    prices = {"openai:a": Price(1, 1, context_window=9), "openai:b": Price(5, 5)}
    model = bind("openai:a", prices=prices, fallbacks={"openai:a": ["openai:b"]})
    assert (model.ceiling(10**6, 10**6), model.context_window) == (10, 9)
    assert (
        bind("openai:a", prices=prices, fallbacks={"openai:a": ["openai:?"]}).ceiling(1, 1) is None
    )
    assert bind(ScriptedModel([], id="local:x")).ceiling(1, 1) == 0
    assert bind("openai:gpt-5").context_window == 400_000


def test_binding_imports_nothing_heavy():
    code = """if True:
        import asyncio, sys
        from onceward.clock import Clock
        from onceward.models.catalog import Catalog
        from onceward.models.config import Config
        from onceward.models.protocol import Request
        from onceward.testing.scripted import ScriptedModel
        catalog = Catalog(Config(), Clock())
        for word in ("openai:a", "openai-chat:a", "anthropic:a", "google:a"):
            catalog.resolve(word)
        asyncio.run(catalog.resolve(ScriptedModel(["hi"])).complete(Request([])))
        print({"openai", "anthropic", "httpx2", "genai_prices", "pydantic_ai"} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
