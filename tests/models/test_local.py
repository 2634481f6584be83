"""Names, downloads, the cache and the server's life, on a random model of a few kilobytes."""

import asyncio
import signal
import subprocess
import sys

import httpx2
import psutil
import pytest

from onceward.errors import OncewardError
from onceward.models.local import LocalModel
from onceward.models.local.convert import Description, convert
from onceward.models.local.source import choose_gguf
from onceward.models.protocol import Message, Model, ModelError, Request, Settings, Text, ToolSpec
from tests.support.model_hub import ModelHub
from tests.support.tiny_llama import write_model

# The grammar never lets the model stop, and keeps its random bytes printable.
ENDLESS = {"grammar": 'root ::= "a"{1900} "b"{1900}'}


def babble(prompt="Go on", **settings):
    return Request([Message("user", (Text(prompt),))], settings=Settings(extra=ENDLESS, **settings))


def servers(parent=None):
    children = psutil.Process(parent).children()
    return [c for c in children if running(c) and "onceward.models.local.serve" in c.cmdline()]


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("tiny"))
    convert(Description.read(folder, "tiny"), [folder / "model.safetensors"], folder / "tiny.gguf")
    return folder / "tiny.gguf"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = ModelHub(tmp_path / "hub")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    for name in ("HF_TOKEN", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    yield hub
    hub.close()


@pytest.fixture
async def local():
    models = []

    def make(name, **options):
        models.append(LocalModel(str(name), **options))
        return models[-1]

    yield make
    for model in models:
        await model.aclose()


async def test_the_server_starts_at_the_first_request_and_prints_nothing(local, gguf_file, capfd):
    model = local(gguf_file)
    model.check()
    assert isinstance(model, Model) and model.id == f"local:{gguf_file}"
    assert not servers()
    replies = await asyncio.gather(*(model.complete(babble(max_tokens=n)) for n in range(1, 9)))
    assert [reply.usage.output_tokens for reply in replies] == [*range(1, 9)]
    assert len(servers()) == 1
    await model.aclose()
    assert not servers()
    assert capfd.readouterr() == ("", "")


async def test_the_port_is_loopback_needs_its_key_and_allows_no_origin(local, gguf_file):
    endpoint = await local(gguf_file).start()
    [server] = servers()
    assert {socket.laddr.ip for socket in server.net_connections()} == {"127.0.0.1"}
    assert endpoint.api_key not in repr((endpoint, server.cmdline(), server.environ()))
    url = f"{endpoint.base_url}/chat/completions"
    assert httpx2.post(url, json={}).status_code == 401
    preflight = httpx2.options(url, headers={"Origin": "http://localhost:3000"})
    assert not preflight.headers.get("access-control-allow-origin")


async def test_requests_do_not_go_through_a_proxy(local, gguf_file, hub, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.setenv(name, hub.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert (await local(gguf_file).complete(babble(max_tokens=3))).text == "aaa"


async def test_a_model_that_never_stops_is_cut_off(local, gguf_file):
    model = local(gguf_file)
    reply = await model.complete(babble())
    assert (reply.stop, reply.usage.output_tokens) == ("length", 1024)


async def test_the_context_bounds_both_prompt_and_reply(local, gguf_file):
    model = local(gguf_file, context_window=256)
    reply = await model.complete(babble(max_tokens=16_000))
    assert reply.stop == "length" and 200 < reply.usage.tokens <= 256
    with pytest.raises(ModelError) as error:
        await model.complete(babble("x" * 300))
    assert error.value.code == "model.context_overflow"


SCHEMA = {"type": "object", "properties": {"sunny": {"type": "boolean"}}, "required": ["sunny"]}
TOOLS = [ToolSpec("weather", "Today's weather.", {"type": "object", "properties": {}})]
TOOL_TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}{% for c in m.tool_calls or [] %}"
    '<tool_call>{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>{% endfor %}'
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


async def test_a_schema_does_not_keep_a_model_from_its_tools(local, tmp_path):
    model = local(write_model(tmp_path / "m", tokenizer_config={"chat_template": TOOL_TEMPLATE}))
    # The bias makes the model open a tool call wherever that is allowed.
    settings = Settings(max_tokens=1, extra={"logit_bias": [["<", 50], ["{", 30]]})
    question = [Message("user", (Text("Sunny?"),))]
    held = await model.complete(Request(question, "", (), SCHEMA, settings))
    free = await model.complete(Request(question, "", TOOLS, SCHEMA, settings))
    assert held.text == "{"
    assert free.usage.output_tokens == 1 and free.text != "{"


async def test_tools_that_the_template_cannot_show_are_reported_once(local, gguf_file, caplog):
    model = local(gguf_file)
    request = babble(max_tokens=1)
    for _ in range(2):
        await model.complete(Request(request.messages, tools=TOOLS, settings=request.settings))
    assert caplog.text.count("answers without its tools") == 1


async def test_a_server_that_died_is_started_again(local, gguf_file):
    model = local(gguf_file)
    await model.complete(babble(max_tokens=1))
    [server] = servers()
    server.kill()
    server.wait()
    assert (await model.complete(babble(max_tokens=2))).text == "aa"


async def test_a_waiter_that_leaves_does_not_stop_the_start(local, gguf_file):
    model = local(gguf_file)
    leaves, stays = asyncio.create_task(model.start()), asyncio.create_task(model.start())
    await asyncio.sleep(0)
    leaves.cancel()
    assert (await stays).url.startswith("http://127.0.0.1:")


async def test_a_damaged_file_fails_with_the_reason(local, gguf_file, tmp_path, capfd):
    (tmp_path / "cut.gguf").write_bytes(gguf_file.read_bytes()[:-5000])
    with pytest.raises(ModelError, match="corrupted or incomplete") as error:
        await local(tmp_path / "cut.gguf").complete(babble())
    assert (error.value.code, error.value.retryable) == ("model.load_failed", False)
    assert not servers()
    assert capfd.readouterr() == ("", "")


async def test_a_folder_is_converted_once_and_again_when_it_changes(local, tmp_path, capfd):
    folder = write_model(tmp_path / "my model")
    await asyncio.gather(local(folder).start(), local(folder).start())
    assert capfd.readouterr().err.count("Converting") == 1
    write_model(folder, config={"rope_theta": 50})
    await local(folder).start()
    assert capfd.readouterr().err.count("Converting") == 1


async def test_one_quantisation_is_downloaded_and_then_needs_no_hub(local, hub, gguf_file, capfd):
    (repo := hub.root / "acme/tiny").mkdir(parents=True)
    for quant in ("Q4_K_M", "Q8_0"):
        (repo / f"tiny-{quant}.gguf").write_bytes(gguf_file.read_bytes())
    await local("acme/tiny:q8_0").start()
    out, err = capfd.readouterr()
    assert hub.downloads == ["tiny-Q8_0.gguf"]
    assert out == "" and "Downloading acme/tiny" in err
    before = hub.requests
    await local("acme/tiny:q8_0").start()
    assert hub.requests == before


async def test_an_unsupported_repository_is_refused_before_its_weights(local, hub):
    write_model(hub.root / "acme/other", config={"model_type": "gemma"})
    with pytest.raises(ModelError, match="model_type is 'gemma'"):
        await local("acme/other").start()
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


async def test_an_unknown_repository_is_named(local):
    with pytest.raises(ModelError, match="acme/nothing") as error:
        await local("acme/nothing").start()
    assert error.value.code == "model.download_failed"


HOST = """
import asyncio, sys
from onceward.models.local import LocalModel

async def main():
    model = LocalModel(sys.argv[1])
    await model.start()
    print("ready", flush=True)
    await asyncio.sleep(600)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("during", "how"), [("download", signal.SIGINT), ("service", signal.SIGKILL)]
)
def test_the_server_goes_with_its_parent(hub, gguf_file, during, how):
    write_model(hub.root / "acme/tiny")
    hub.flowing.clear()
    name = "acme/tiny" if during == "download" else gguf_file
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOST, name], **pipes) as host:
        try:
            assert hub.downloading.wait(60) if during == "download" else host.stdout.readline()
            [server] = servers(host.pid)
            host.send_signal(how)
            host.wait(30)
        finally:
            host.kill()
    for _ in range(600):
        if running(server):
            psutil.wait_procs([server], timeout=0.05)
    assert not running(server)


@pytest.mark.parametrize(
    "name", ["", "smollm", "gone.gguf", "./gone", "models/gone.GGUF", "/no/such", "a/b/c", "~/gone"]
)
def test_check_names_a_missing_file(name):
    with pytest.raises(OncewardError, match="no file or folder") as error:
        LocalModel(name).check()
    assert error.value.code == "model.not_found"


def test_check_refuses_what_is_not_a_model(tmp_path):
    with pytest.raises(OncewardError, match="neither a GGUF file nor"):
        LocalModel(str(tmp_path)).check()
    (tmp_path / "page.gguf").write_text("<html>")
    with pytest.raises(OncewardError, match="not a GGUF file"):
        LocalModel(str(tmp_path / "page.gguf")).check()


def test_check_says_how_to_install_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(OncewardError, match=r"pip install .*\[local\]"):
        LocalModel("acme/tiny").check()


SHARDS = ["big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf"]
FILES = ["m-BF16.gguf", "m.f16.GGUF", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("choice", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        ("F16", ["m.f16.GGUF"]),
        ("m-Q8_0.gguf", ["m-Q8_0.gguf"]),
        ("q6_k", SHARDS),
        (SHARDS[1], SHARDS),
    ],
)
def test_a_choice_selects_one_model_with_all_its_shards(choice, files):
    assert choose_gguf("acme/m", FILES, choice) == files


def test_a_choice_that_fits_nothing_lists_what_there_is():
    with pytest.raises(OncewardError, match=r"'Q4_K'.*m-Q4_K_M\.gguf"):
        choose_gguf("acme/m", FILES, "Q4_K")
