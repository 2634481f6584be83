"""Everyday edits to a pipeline of five stages, and exactly what each asks and pays for."""

import sys
from collections import Counter
from pathlib import Path

import pytest

from onceward import Engine
from onceward.testing import ScriptedModel, prompt_of

HEAD = "from pathlib import Path\nfrom onceward import step, workflow\nfrom config import record\n"
HELPER = """
def tidy(text):
    line = text.strip()
    return line
"""
STORE = """
@step
def store(name: str, summary: str) -> None:
    record(f"store {name}", tidy(summary))
"""
APP = f"""{HEAD}
CHANNEL = "#docs"
TITLE = "Weekly"
WIDTH = 2
{HELPER}
@step(effect="read")
def listing() -> list[str]:
    return sorted(path.stem for path in Path().glob("*.md"))

@step(effect="read")
def read(name: str) -> str:
    return Path(f"{{name}}.md").read_text()
{STORE}
@step
def publish(title: str, headline: str) -> None:
    record("publish", headline)

@step
def notify(text: str) -> None:
    record("notify", CHANNEL)

@workflow(name="priced")
async def priced(ctx) -> None:
    names = await listing()

    async def summarise(name):
        text = await read(name)
        summary = (await ctx.agent(f"Summarise: {{text}}")).output
        await store(name, summary)
        return summary

    summaries = await ctx.map(summarise, names, limit=WIDTH)
    headline = (await ctx.agent(f"Headline: {{min(summaries)}}")).output
    await ctx.agent(f"Proofread: {{headline}}")
    await publish(TITLE, headline)
    await notify("It is out.")
"""
CONFIG = """
def record(what, text):
    with open("effects", "a") as file:
        print(what, file=file)
"""
PROOFREAD = '    await ctx.agent(f"Proofread: {headline}")\n'
PUBLISH, NOTIFY = "    await publish(TITLE, headline)\n", '    await notify("It is out.")\n'
MAP, HEADLINE = "    summaries =", "    headline ="
RATE = 'await ctx.map(lambda name: ctx.agent(f"Rate: {name}"), names'
AFTER_THE_MAP = {"publish history": 1, "notify history": 1}
STORE_EDITED = {"store code": 3, **AFTER_THE_MAP}

# The text to replace and its replacement, the requests that it costs, and its gates, each as the
# tool and what differs. Every gate is approved, so a repeated effect gates the effects after it.
EDITS = {
    "reword a prompt, and get the same replies": ("Summarise:", "Sum up:", 3, {}),
    "reword a prompt, and get other replies": (
        "Summarise:",
        "Shout:",
        5,
        {"store arguments": 3, "publish arguments history": 1, "notify history": 1},
    ),
    "reword a prompt that no effect uses": ("Proofread:", "Check:", 1, {}),
    "change a model": ('{headline}")', '{headline}", model=OTHER)', 1, {}),
    "change a setting": ('{text}")', '{text}", settings={"temperature": 0})', 3, {}),
    "add a log line and a phase": (
        PUBLISH,
        f'    ctx.log("Go")\n    ctx.phase("Out")\n{PUBLISH}',
        0,
        {},
    ),
    "add a comment and a docstring": (
        '    record("publish"',
        '    "Post."  # So.\n    record("publish"',
        0,
        {},
    ),
    "add a model stage": (PROOFREAD, f'    await ctx.agent("Translate: it")\n{PROOFREAD}', 1, {}),
    "add a map over the same items": (HEADLINE, f"    {RATE})\n{HEADLINE}", 3, {}),
    "add one before the first, with a key": (MAP, f"    {RATE}, key=str.upper)\n{MAP}", 3, {}),
    # A branch is named by its item and by how often that came before, so the new map takes the
    # names of the old one, whose calls then look new.
    "add one before the first, with no key": (
        MAP,
        f"    {RATE})\n{MAP}",
        6,
        {"store history": 3, **AFTER_THE_MAP},
    ),
    "add an effect at the end": (NOTIFY, f'{NOTIFY}    await notify("Goodbye.")\n', 0, {}),
    "remove a model stage": (PROOFREAD, "", 0, {}),
    "move a model stage past an effect": (PROOFREAD + PUBLISH, PUBLISH + PROOFREAD, 0, {}),
    "swap two effects": (PUBLISH + NOTIFY, NOTIFY + PUBLISH, 0, AFTER_THE_MAP),
    "reorder the items": ("summarise, names,", "summarise, names[::-1],", 0, {}),
    "change a limit": ("WIDTH = 2", "WIDTH = 8", 0, {}),
    "rename a variable of the body": ("summaries", "results", 0, {}),
    "rename a function of the body": ("summarise", "each", 0, {}),
    "rename a variable in an effect's code": (
        "line = text.strip()\n    return line",
        "cut = text.strip()\n    return cut",
        0,
        STORE_EDITED,
    ),
    "rename an effect's helper": ("tidy", "clean", 0, STORE_EDITED),
    "move a helper to another module": (HELPER, "from pricing import tidy\n", 0, {}),
    "move a step to another module": (STORE, "from pricing import store\n", 0, {}),
    "add an option to a step": ("@step\ndef publish", "@step(timeout=30)\ndef publish", 0, {}),
    "edit a read, which gives the same": (".read_text()", '.read_text("utf-8")', 0, {}),
    "edit an effect's helper": (".strip()", ".rstrip()", 0, STORE_EDITED),
    "change an effect's constant": ('"#docs"', '"#news"', 0, {"notify code": 1}),
    "change a constant that is an argument": (
        '"Weekly"',
        '"Daily"',
        0,
        {"publish arguments": 1, "notify history": 1},
    ),
}
FILES = {
    "add an item to the listing": ("d", 1, AFTER_THE_MAP),
    "change one document": ("c", 1, {"store arguments history": 1, **AFTER_THE_MAP}),
}


def reply(request):
    verb, _, text = prompt_of(request).partition(": ")
    return text.upper() if verb == "Shout" else text


class Pipeline:
    def __init__(self, load):
        self.load, self.models = load, [ScriptedModel(reply, id=f"scripted:{x}") for x in "ab"]

    def deploy(self, text):
        flow = self.load(app=text, config=CONFIG, pricing=HEAD + HELPER + STORE)
        sys.modules["app"].OTHER = self.models[1]
        return flow

    async def after(self, edit, **options):
        """The requests that a resume pays for, its gates, and the effects that it makes."""
        for name in "abc":
            Path(f"{name}.md").write_text(f"text {name}")
        async with Engine("memory:", model=self.models[0]) as engine:
            run = await engine.run(self.deploy(APP)())
            assert (run.status, run.usage.requests) == ("completed", 5)
            Path("effects").write_text("")
            self.deploy(edit())
            run, gates = await engine.resume(run, **options), Counter()
            while run.gates:
                gates.update(" ".join([x.tool, *x.earlier.differs]) for x in run.gates)
                run = await engine.recover(run, approve=run.gates)
        assert run.status == "completed"
        requests = sum(len(model.requests) for model in self.models) - 5
        return requests, gates, Path("effects").read_text().splitlines()


@pytest.mark.parametrize("edit", EDITS)
async def test_an_edit_of_the_code(edit, load):
    old, new, requests, gates = EDITS[edit]
    assert old in APP
    paid, asked, effects = await Pipeline(load).after(lambda: APP.replace(old, new))
    assert (paid, asked) == (requests, gates)
    assert len(effects) == sum(gates.values()) + (edit == "add an effect at the end")


@pytest.mark.parametrize("edit", FILES)
async def test_an_edit_of_the_documents(edit, load):
    name, requests, gates = FILES[edit]

    def write():
        Path(f"{name}.md").write_text("text z")
        return APP

    found = await Pipeline(load).after(write, recheck=True)
    assert found == (requests, gates, [f"store {name}", "publish", "notify"])
