"""Three worker processes make 600 requests to a loopback provider that enforces a rate limit.

python -m tests.models.limits [CASE_NUMBER ...]
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support.provider import Provider
from tests.support.rate_limits import Limit

FLOW = """
from onceward import workflow

@workflow
async def ask(ctx, count: int):
    await ctx.map(lambda n: ctx.agent(f"{n} " + "word " * (n * 37 % 200)), range(count))
"""
QUEUE = """
import asyncio, flow, onceward

async def main():
    async with onceward.Engine() as engine:
        for _ in range(3):
            await engine.start(flow.ask(200))

asyncio.run(main())
"""
RPM, TPM = 2400, 300_000
CASES = [
    ("rpm set, bucket", f"rpm = {RPM}", lambda: Limit(RPM, headers=False)),
    ("rpm set, window", f"rpm = {RPM}", lambda: Limit(RPM, kind="window", headers=False)),
    ("tpm set, bucket", f"tpm = {TPM}", lambda: Limit(TPM, "tokens", headers=False)),
    ("requests from headers, bucket", "", lambda: Limit(RPM)),
    ("requests from headers, window", "", lambda: Limit(RPM, kind="window")),
    ("tokens from headers, bucket", "", lambda: Limit(TPM, "tokens")),
    ("requests from headers, bucket of a minute", "", lambda: Limit(480, period=60)),
    ("no setting and no headers, bucket", "", lambda: Limit(RPM, headers=False)),
]


def measure(name, setting, limit):
    with tempfile.TemporaryDirectory() as folder, Provider(latency=0.1, record=False) as provider:
        provider.admit, verdicts = lambda x: verdicts.append(limit(x)) or verdicts[-1], []
        Path(folder, "flow.py").write_text(FLOW)
        Path(folder, "onceward.toml").write_text(f"[endpoints.openai-chat]\n{setting}\n")
        options = {"cwd": folder, "env": os.environ | provider.env, "stderr": subprocess.DEVNULL}
        subprocess.run([sys.executable, "-c", QUEUE], check=True, **options)
        command = ["-m", "onceward", "worker", "flow.py", "--until-idle", "--concurrency", "1"]
        for worker in [subprocess.Popen([sys.executable, *command], **options) for _ in range(3)]:
            worker.wait()
        with closing(sqlite3.connect(Path(folder, ".onceward/store.db"))) as store:
            query = "SELECT coalesce(sum(rev), 0) FROM onceward_rows WHERE kind = 'rate'"
            [(writes,)] = store.execute(query)
    later = [fits for fits, _ in verdicts[600:]]
    print(
        f"{name}: {len(limit.admitted)} served, {limit.reached:.0%} of the limit, "
        f"{limit.refused} refused ({limit.refused / provider.count:.1%}), "
        f"{later.count(False)} of the {len(later)} after the first 600, {writes} store writes",
        flush=True,
    )


if __name__ == "__main__":
    for name, setting, limit in [CASES[int(n)] for n in sys.argv[1:]] or CASES:
        measure(name, setting, limit())
