"""The workspace tools, the shell and worktrees, each as journaled calls of a workflow."""

import subprocess
from pathlib import Path

from benchmarks.texts import make_texts
from benchmarks.wide.library import Timing
from benchmarks.wide.probes import median_of, performed, side_by_side, within
from onceward import Engine, toolsets

ROOT = Path("project")
LINE = 60
NEEDLE = "def rarely_seen():"


def lines_of(count):
    page = " ".join(make_texts(200)).replace("\n", " ")
    starts = (index * LINE % (len(page) - LINE) for index in range(count))
    return "".join(f"{page[at : at + LINE]}\n" for at in starts)


def plant(files):
    """Folders of 20 files of 100 lines, and one more file, which holds the needle."""
    text = lines_of(100)
    for index in range(files):
        path = ROOT / "src" / f"package{index // 20}" / f"module{index}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {index}\n{text}")
    (ROOT / "src" / "needle.md").write_text(NEEDLE)


async def uses(url, title, calls):
    """`calls` gives each title a function, the end of its answer, and its units."""
    async with Engine(url) as engine:
        for name, (function, ending, *units) in calls.items():
            answer, seconds = await within(engine, function, 3 if units[0] > 1 else 25)
            assert answer.endswith(ending), f"{name} gave {answer[-200:]!r}"
            yield Timing(f"{name} {title}", seconds, *units)


def on_tree(url, n, title):
    plant(n)
    space, path, each = toolsets.Workspace(ROOT), "src/needle.md", (n, "file")
    found = f"{path}:1:{NEEDLE}"
    calls = {
        "`read_file`": (lambda _: space.read_file(path), NEEDLE, 1, "call"),
        "`write_file`": (lambda _: space.write_file(path, NEEDLE), f"{path}.", 1, "call"),
        "`list_files` for one": (lambda _: space.list_files(glob="*.md"), path, *each),
        "`search_files` for a word": (lambda _: space.search_files("rarely_seen"), found, *each),
        "`search_files` for a pattern": (
            lambda _: space.search_files(r"^\w+ \w+_seen\("),
            found,
            *each,
        ),
    }
    return uses(url, title, calls)


def on_file(url, n, title):
    ROOT.mkdir()
    space, text, each = toolsets.Workspace(ROOT), lines_of(n - 1) + NEEDLE, (n, "line")
    calls = {
        "`write_file`": (lambda _: space.write_file("long", text), "long.", *each),
        "`edit_file`": (lambda i: space.edit_file("long", "():", f"_{i}():"), "long.", *each),
        "`read_file`": (lambda _: space.read_file("long", start=n), "seen_0_1_2():", *each),
        "`search_files`": (lambda _: space.search_files("rarely_seen"), "seen_0_1_2():", *each),
    }
    return uses(url, title, calls)


async def shell(url, n, title, sandbox):
    ROOT.mkdir()
    run = toolsets.Shell(ROOT, approval=False, sandbox=sandbox).run
    async with Engine(url) as engine:
        _, seconds = await within(engine, lambda i: run(f"echo {i} >>log"), n)
        assert (ROOT / "log").read_text().split() == list(map(str, range(n)))
        yield Timing(f"A command {title}", seconds, 1, "command")
        output, seconds = await within(engine, lambda _: run(f"yes | head -c {n}000000"))
        assert f"[{n * 10**6 - 30_000} bytes left out]" in output
        yield Timing(f"A command's long output {title}", seconds, n, "MB")


def repository(files):
    plant(files)
    who = "-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost"
    for words in (["init"], ["add", "."], [*who, "-c", "gc.auto=0", "commit", "-m", "Start"]):
        subprocess.run(["git", "-C", ROOT, *words], check=True, capture_output=True)


async def patch(tree):
    await toolsets.Workspace(tree).write_file("src/needle.md", "changed")
    diff = await tree.diff()
    assert diff.count("diff --git") == 1 and "\n+changed" in diff, diff
    return tree


async def large_worktree(url, n, title):
    async def body():
        tree, made = await median_of(lambda _: toolsets.worktree(ROOT), 1)
        _, compared = await median_of(lambda _: patch(tree), 3)
        _, removed = await median_of(lambda _: tree.remove(), 1)
        assert not Path(tree).exists()
        return {"Making": made, "The diff of": compared, "Removing": removed}

    repository(n)
    async with Engine(url) as engine:
        for name, seconds in (await performed(engine, body)).items():
            yield Timing(f"{name} {title}", seconds, n, "file")


async def many_worktrees(url, n, title):
    async def one(_):
        await (await patch(await toolsets.worktree(ROOT))).remove()

    repository(50)
    async with Engine(url) as engine:
        _, seconds = await side_by_side(engine, one, n)
    assert len(list(ROOT.glob(".git/refs/onceward/*/work"))) == n
    yield Timing(title, seconds, n, "worktree")
