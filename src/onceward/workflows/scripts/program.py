"""`Script`: source and an allowance, as a program that any worker can find again."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
from pathlib import Path
from typing import Any

from onceward.errors import OncewardError
from onceward.journal.runs import RunRow, StoredScript
from onceward.replay.calls import here
from onceward.values.codecs import codec_for, plain
from onceward.values.fingerprints import Fingerprint, fingerprint_of
from onceward.values.keys import digest
from onceward.workflows.programs import Invocation, Program
from onceward.workflows.scripts.allow import Allow

SCRIPT = "script:python"


class Script(Program[Any]):
    """Python source that runs in a sandbox. Calling it binds its `args`, and runs nothing.

    Without `allow`, a new run gets an empty `Allow`, and a resume keeps what its line had.
    """

    name = SCRIPT

    def __init__(self, source: str, allow: Allow | None = None) -> None:
        if not isinstance(source, str):
            raise OncewardError("script.invalid", "A script is text. Read the file first.")
        if not source.strip():
            raise OncewardError("script.invalid", "The script is empty.")
        self.source, self.allow = source, allow
        try:
            self._size = len(source.encode())
        except UnicodeEncodeError as error:
            raise OncewardError("script.invalid", f"The script is not Unicode: {error}.") from None

    def __call__(self, **args: Any) -> Invocation[Any]:
        return self.with_json(args)

    def fingerprint(self) -> Fingerprint:
        allow = self.allow or Allow()
        named = [*allow.tools.values(), *allow.agents.values(), *allow.workflows.values()]
        return fingerprint_of(named, math.inf, into_steps=False, salt=digest(self.source))

    def format_1_code(self) -> str:
        return digest(self.source)

    def check_arguments(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise OncewardError("workflow.bad_arguments", "A script's args are a JSON object.")
        checked: dict[str, Any] = plain(codec_for(Any).encode(data, "The script's args"))
        return checked

    def identify(self, run: RunRow) -> None:
        run.script = StoredScript(self.source, self._allowed(run.script).keep())

    async def check(self) -> None:
        """Raise `script.invalid`, with the lines, unless it parses and its types check."""
        from onceward.workflows.scripts.sandbox import Sandbox

        with contextlib.closing(Sandbox(self.source, self._allowed(None).limits)) as sandbox:
            if error := (await asyncio.wrap_future(sandbox.check())).error:
                raise error

    async def execute(self, arguments: dict[str, Any]) -> Any:
        from onceward.workflows.scripts.bridge import Bridge

        execution = here().execution
        stored, execution.can_stay_warm = execution.run.script, False
        # One that a workflow nests is not the run's own, and does not get its rights.
        allow = self._allowed(stored if stored and stored.source == self.source else None)
        return await Bridge(self.source, allow).run(arguments)

    def _allowed(self, stored: StoredScript | None) -> Allow:
        allow = self.allow or (Allow.restore(stored.allow) if stored else Allow())
        if self._size > (limit := allow.limits.source_bytes):
            raise OncewardError(
                "script.too_long",
                f"The script has {self._size:,} bytes, and the limit is {limit:,}. "
                "Pass its data in args.",
            )
        return allow


def script_from_file(path: str | os.PathLike[str], allow: Allow | None = None) -> Script:
    """The script in a UTF-8 file. Its runs record the path, for a later resume."""
    try:
        script = Script(Path(path).read_text(encoding="utf-8-sig"), allow)
    except (OSError, UnicodeDecodeError) as error:
        raise OncewardError(
            "script.unreadable", f"Cannot read {os.fspath(path)} as UTF-8 text: {error}."
        ) from None
    script.file = os.path.realpath(path)
    return script
