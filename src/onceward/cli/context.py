"""A command's store, scope and model, and the handling of errors and signals."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, NoReturn

from typer import TyperException

from onceward.cli.output import Output
from onceward.errors import OncewardError

if TYPE_CHECKING:
    import asyncio

    from onceward.engine import Engine
    from onceward.stores import Store

INTERRUPTED = 130
PATIENCE = 4.2
"""Seconds from Ctrl-C to exit, whatever is still running."""


class CommandContext:
    def __init__(
        self, out: Output, store: str | None, scope: str | None, model: str | None
    ) -> None:
        self.out, self.store_url, self.model = out, store, model
        self.scope = "default" if scope is None else scope
        self.on_interrupt: Callable[[], None] = lambda: out.error("cli.interrupted", "Interrupted.")
        """Prints the command's final message after a signal. It may be called from any thread."""
        self._stop: asyncio.Event | None = None
        self._signal = 0
        self._leaving = threading.Lock()

    def store(self, *, read_only: bool = False, create: bool = True) -> Store:
        """The store, not yet opened. A relative path in its URL is fixed now."""
        from onceward.models.config import load_config
        from onceward.stores import store_from

        url = self.store_url or load_config().store
        store = store_from(url, read_only=read_only)
        if not create and (path := getattr(store, "path", None)) and not os.path.exists(path):
            return store_from(url, read_only=True)
        return store

    def engine(
        self, store: Store | None = None, *, read_only: bool = False, **options: Any
    ) -> Engine:
        """An engine for `async with`. `options` go to `Engine`."""
        from onceward.engine import Engine

        store = store or self.store(read_only=read_only)
        return Engine(store, model=self.model, scope=self.scope, **options)

    def command_line(self, *words: str) -> str:
        """A command to type next, with the options that the environment does not supply."""
        words = ("onceward", *words)
        if self.store_url and self.store_url != os.environ.get("ONCEWARD_STORE"):
            words += ("--store", without_password(self.store_url))
        if self.scope != (os.environ.get("ONCEWARD_SCOPE") or "default"):
            words += ("--scope", self.scope)
        return shlex.join(words)

    def drain_on_signal(self) -> asyncio.Event:
        """From now on SIGTERM and Ctrl-C set the event that this returns, and cancel nothing."""
        import asyncio

        self._stop = asyncio.Event()
        return self._stop

    def execute(self, body: Callable[[], Any]) -> int:
        """Run a command to its exit status."""
        try:
            _import_engine()
            status = body()
            if isinstance(status, Coroutine):
                import asyncio

                status = asyncio.run(self._guard(status))
            return status or 0
        except OncewardError as error:
            from onceward.values.stored_errors import failure_of

            failure = failure_of(error)
            frames = failure.traceback if error.code == "workflow.load_failed" else ""
            self.out.error(failure.code, failure.message, frames)
        except TyperException as error:
            self.out.error("cli.usage", error.format_message())
            return 2
        except KeyboardInterrupt:
            self._leave()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.out.stream.fileno())
        except Exception as error:
            import traceback

            self.out.error("cli.unexpected", repr(error), traceback.format_exc())
        finally:
            if "onceward.definitions.loading" in sys.modules:
                gc.unfreeze()  # Frozen objects refer to the user's, which must be finalized.
        return 1

    async def _guard(self, body: Coroutine[Any, Any, Any]) -> Any:
        import asyncio

        from onceward.engine import preempting

        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(body)

        # A handler added through the loop could not run while user code blocks the loop.
        def handle(number: int, _: object) -> None:
            again, self._signal = self._signal, number
            if again and number == signal.SIGINT:
                threading.Thread(target=self._leave).start()
            elif not again and not loop.is_closed():
                loop.call_soon_threadsafe(self._stop.set if self._stop else task.cancel)
                if number == signal.SIGINT or not self._stop:
                    _later(PATIENCE, self._leave)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handle)
        if hasattr(os, "register_at_fork"):  # A step's child must die when it is terminated.
            os.register_at_fork(after_in_child=_restore_signals)
        try:
            with preempting():
                return await task
        except asyncio.CancelledError:
            self._leave()
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)

    def _leave(self) -> NoReturn:
        """Exit without waiting for threads. Whatever was acknowledged is already in the store."""
        self._leaving.acquire()
        with contextlib.suppress(Exception):
            self.on_interrupt()
            sys.stdout.flush()
        os._exit(128 + self._signal if self._signal else INTERRUPTED)


def _restore_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _import_engine() -> None:
    """Import the engine with garbage collection off, which saves a fifth of a quick command."""
    gc.disable()
    import onceward.engine  # noqa: F401

    gc.freeze()
    # A wide `map` keeps many objects alive, and Python's default of 700 scans them over and over.
    gc.set_threshold(20_000)
    gc.enable()


def _later(seconds: float, action: Callable[[], object]) -> None:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()


def finish(status: int) -> NoReturn:
    """Exit, without waiting long for a sync step that its run has given up on."""

    def abandon() -> None:
        if any(thread.name.startswith("onceward-step") for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(status)

    _later(0.5, abandon)
    sys.exit(status)


def without_password(url: str) -> str:
    if url.strip().lower().startswith(("sqlite:", "file:")):
        return url
    url = re.sub(r"(?i)(?<=[?&])\w*passw\w*=[^&]*&?", "", url).rstrip("?&")
    return re.sub(r"(?s)(://[^:/]*):.*@", r"\1@", url)


def os_user() -> str:
    import getpass

    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
