"""What the suites share: child processes, the peers' environment, stores and output."""

import compileall
import json
import os
import platform
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
PEERS = (
    "langgraph",
    "dbos",
    "absurd-sdk",
    "cocoindex",
    "restate-sdk",
    "openai-agents",
    "pydantic-ai-slim",
)
RESTATE_SERVER = "1.8.1"
NO_TELEMETRY = {
    "COCOINDEX_DISABLE_USAGE_TRACKING": "1",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


class ChildFailed(Exception):
    pass


def child_environment(**extra):
    """Default settings for Onceward, and leave for Python to keep what it compiles."""
    dropped = ("ONCEWARD_", "PYTHONDONTWRITEBYTECODE")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return kept | NO_TELEMETRY | {"PYTHONPATH": str(ROOT)} | extra


@contextmanager
def child(python, module, *arguments, folder, **environment):
    """A fresh process, which ends with the block, as do any that it started."""
    with subprocess.Popen(
        [python, "-m", module, *map(str, arguments)],
        cwd=folder,
        env=child_environment(**environment),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def answer_of(process, timeout=180):
    """The JSON value on a child's last line."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"no result after {timeout:g} s") from None
    if process.returncode:
        raise ChildFailed(errors[-3000:].strip() or f"exit status {process.returncode}")
    return json.loads(output.splitlines()[-1])


def rows_of(python, module, *arguments, folder, **environment):
    """The list of rows that a fresh process prints, or one row with its error."""
    with child(python, module, *arguments, folder=folder, **environment) as process:
        try:
            return answer_of(process)
        except ChildFailed as error:
            return [{"error": str(error)}]


def parse_with_cases(parser, argv, names):
    """The options, and those of `names` that start with one of the other arguments."""
    parser.add_argument("only", nargs="*", help=f"the starts of names among: {', '.join(names)}")
    options = parser.parse_args(argv)
    for start in options.only:
        if not any(name.startswith(start) for name in names):
            parser.error(f"no case starts with {start!r}; --help lists them")
    return options, [name for name in names if name.startswith(tuple(options.only) or "")]


def add_peers_option(parser):
    parser.add_argument(
        "--peers-python",
        type=os.path.abspath,
        metavar="PATH",
        help="a Python that has benchmarks/requirements.txt (default: install in .venv-peers)",
    )


def install_peers():
    folder, wanted = ROOT / ".venv-peers", HERE / "requirements.txt"
    python, installed = str(folder / "bin" / "python"), folder / "requirements.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        progress(f"Installing the peers in {folder.name}")
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "-r", wanted], check=True)
        installed.write_text(wanted.read_text())
    return python


def install_restate(peers_python):
    """The path of Restate's server, from its makers' npm package, kept in the peers' environment.

    This is the package with the program alone. The one that wraps it reports each install.
    """
    processor = {"aarch64": "arm64", "x86_64": "x64"}.get(platform.machine(), platform.machine())
    package = f"@restatedev/restate-server-{sys.platform}-{processor}"
    folder = Path(peers_python).parent.parent / f"restate-{RESTATE_SERVER}"
    program = folder / "node_modules" / package / "bin" / "restate-server"
    if not program.exists():
        if not shutil.which("npm"):
            sys.exit("Restate's server comes from npm. Install npm, or name other --subjects.")
        progress(f"Installing Restate's server in {folder}")
        options = "--silent", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder
        subprocess.run(["npm", "install", *options, f"{package}@{RESTATE_SERVER}"], check=True)
    return str(program)


def byte_compile():
    for folder in (ROOT / "src", HERE):
        compileall.compile_dir(folder, quiet=1)


@contextmanager
def fresh_store(kind, servers):
    """An empty folder, and the URL of an empty store. `servers` maps kinds to running servers."""
    with tempfile.TemporaryDirectory(prefix="onceward-bench-") as folder:
        if kind in servers:
            with servers[kind].database() as url:
                yield folder, url
        else:
            urls = {"sqlite": f"sqlite:///{folder}/store.db", "file": f"file://{folder}/store"}
            yield folder, urls.get(kind, "memory:")


def sync_microseconds():
    with tempfile.TemporaryFile(buffering=0) as file:
        times = []
        for _ in range(101):
            os.pwrite(file.fileno(), bytes(1024), 0)
            start = time.perf_counter()
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return sorted(times)[50] * 1e6


def describe_machine(peers_python=None, postgres=None):
    """Hardware and versions, as two lines of text."""
    cpu = ""
    with suppress(OSError, IndexError):
        listing = subprocess.run(["lscpu"], capture_output=True, text=True).stdout
        cpu = listing.split("Model name:")[1].splitlines()[0].strip()
    hardware = (
        f"{os.cpu_count()} cores ({cpu or platform.processor()}, {platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}; a sync takes "
        f"{sync_microseconds():.0f} µs; load average {os.getloadavg()[0]:.1f} at the start"
    )
    versions = [
        f"onceward {version('onceward')}",
        f"Python {platform.python_version()}",
        f"SQLite {sqlite3.sqlite_version}",
    ]
    if postgres:
        versions.append(f"PostgreSQL {postgres.sql('SHOW server_version').split()[0]}")
    if peers_python:
        script = (
            "import platform; from importlib.metadata import version; "
            f"print(*(f'{{n}} {{version(n)}}' for n in {PEERS}), sep=', ', end=' '); "
            "print(f'(on Python {platform.python_version()})')"
        )
        versions.append(subprocess.check_output([peers_python, "-c", script], text=True).strip())
    return f"Hardware: {hardware}.\n\nVersions: {', '.join(versions)}."


def describe_steal(before):
    """How long a virtual machine's cores were kept waiting by its host since `before`."""
    now = psutil.cpu_times()
    stolen = getattr(now, "steal", 0) - getattr(before, "steal", 0)
    worked = now.user + now.system - before.user - before.system
    return f"Steal time: {stolen / max(worked, 0.01):.1%} of the processor time used."


class Results:
    """Rows of one run of a suite, saved as JSON lines as they come."""

    def __init__(self, suite, path=None):
        self.path = path or HERE / "results" / time.strftime(f"{suite}-%Y%m%d-%H%M%S.jsonl")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("")
        self.rows = []

    def add(self, row):
        self.rows.append(row)
        with self.path.open("a") as file:
            print(json.dumps(row), file=file)
        shown = [value for value in row.values() if value is not None]
        progress(" ".join(figure(x) if isinstance(x, float) else str(x) for x in shown))

    @property
    def exit_status(self):
        return int(any("error" in row for row in self.rows))


def run(main):
    # SIGTERM unwinds too, so that no server or child is left behind.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    sys.exit(main())


def progress(text):
    print(text, file=sys.stderr, flush=True)


def figure(value):
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def times(ratio):
    return f"{figure(ratio)}\N{MULTIPLICATION SIGN}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
