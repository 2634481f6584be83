import asyncio

import pytest

from onceward import Engine, OncewardError
from onceward.server import tokens


async def test_a_token_grants_its_scope_until_it_is_revoked(store_url):
    async with Engine(store_url) as engine:
        acme, other = engine.scoped("acme", "ada"), engine.scoped("acme2")
        secret, token = await tokens.create(acme, "approve")
        assert await tokens.look_up(engine, secret) == token
        assert (token.scope, token.owner, token.role) == ("acme", "ada", "approve")
        assert token.allows("view") and not token.allows("operate")
        assert await tokens.look_up(engine, token.id) is None
        assert (await tokens.list_tokens(acme), await tokens.list_tokens(other)) == ([token], [])
        with pytest.raises(OncewardError, match=r"token\.not_found"):
            await tokens.revoke(other, token.id)

        cookie, _ = await tokens.sign_in(engine, secret)
        assert await tokens.look_up(engine, cookie, "session")
        assert await tokens.look_up(engine, cookie) is None
        await tokens.revoke(acme, token.id)
        assert await tokens.look_up(engine, secret) is None
        assert await tokens.look_up(engine, cookie, "session") is None
        assert await tokens.list_tokens(acme) == []


async def test_only_the_hash_is_stored(tmp_path):
    async with Engine(tmp_path.as_uri()) as engine:
        secret, token = await tokens.create(engine)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert token.id.encode() in stored
    assert secret[3:].encode() not in stored


async def test_a_link_opens_one_session_and_is_no_api_token(sqlite_url):
    async with Engine(sqlite_url) as engine:
        secret = (await tokens.create_link(engine, "http://localhost")).rpartition("/")[2]
        assert await tokens.look_up(engine, secret) is None
        sessions = await asyncio.gather(*(tokens.sign_in(engine, secret) for _ in range(5)))
        assert len([session for session in sessions if session]) == 1


async def test_an_expired_token_grants_nothing():
    async with Engine("memory:") as engine:
        secret, _ = await tokens.create(engine, expires_in=0.001)
        await asyncio.sleep(0.01)
        assert await tokens.look_up(engine, secret) is None
        assert await tokens.list_tokens(engine) == []
