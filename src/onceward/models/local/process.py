"""The parent's handle on a serving process.

llama.cpp runs apart because it takes over signals, writes to stdout and stderr, aborts on some bad
files, and cannot be interrupted; nor can a download's threads.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field

from onceward.models.protocol import ModelError


@dataclass(frozen=True)
class Endpoint:
    """Where a running model listens. The OpenAI protocols are under `base_url`."""

    url: str
    api_key: str = field(repr=False)
    shows_tools: bool
    """Whether the chat template tells the model about its tools."""

    @property
    def base_url(self) -> str:
        return f"{self.url}/v1"


class ServerProcess:
    def __init__(self, name: str, context: int) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "onceward.models.local.serve", name, str(context)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the parent, which decides when the model goes.
            start_new_session=True,
            # Threads that spin while they wait are far slower on a machine with other work.
            env={"GOMP_SPINCOUNT": "10000", **os.environ},
        )
        self.stop = weakref.finalize(self, _stop, self._child, os.getpid())
        self.ready: Future[Endpoint] = Future()
        # A running future cannot be cancelled, so one waiter that leaves does not fail the rest.
        self.ready.set_running_or_notify_cancel()
        threading.Thread(target=self._await_report, args=(name,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def _await_report(self, name: str) -> None:
        assert self._child.stdout
        with self._child.stdout as pipe:
            line = pipe.readline()
        try:
            report = json.loads(line)
        except ValueError:
            report = {
                "code": "model.load_failed",
                "message": f"The process for local:{name} ended with status {self._child.wait()} "
                "before it was ready. Check that the model is whole and fits in memory.",
            }
        if "url" in report:
            self.ready.set_result(Endpoint(**report))
        else:
            self.stop()
            self.ready.set_exception(ModelError(report["code"], report["message"]))


def _stop(child: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        assert child.stdin
        child.kill()
        child.stdin.close()
        child.wait()
