"""`onceward serve` and `onceward token`, as processes."""

import asyncio
import json
import subprocess
import sys

from tests.proofs import streams
from tests.support.served import client


async def test_streams_lose_nothing_across_a_kill_and_a_stop():
    found = await streams.load_streams(8, count=3)
    assert found["streams open at once"] == 8 and found["reconnections"] >= 8


async def test_tokens_are_created_listed_and_revoked_beside_a_server():
    async with streams.serving() as (server, _, _):

        async def onceward(*words):
            command = [sys.executable, "-m", "onceward", *words, "--store", server.store, "--json"]
            done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
            return json.loads(done.stdout)

        made = await onceward("token", "--scope", "acme", "--owner", "ada")
        async with client(server.url, made["token"]) as api:
            identity = (await api.get("/session")).json()
            assert identity == {"scope": "acme", "owner": "ada", "role": "view"}
            (listed,) = await onceward("token", "--scope", "acme", "--list")
            assert made["token"] not in str(listed)
            await onceward("token", "--scope", "acme", "--revoke", listed["id"])
            assert (await api.get("/session")).status_code == 401
        taken = await onceward("serve", "--port", str(server.port))
        assert taken["error"]["code"] == "server.cannot_listen"
