"""An MCP server for tests: `mcp_server.py LOG` on stdio, or `mcp_server.py LOG FD` over HTTP.

It writes each start and each call to LOG, so that they are counted outside the product.
"""

import asyncio
import os
import socket
import sys
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp_types import CallToolResult, ToolAnnotations

TOKEN = "tok-0123456789abcdef"
LOG = Path(sys.argv[1])
READ = ToolAnnotations(read_only_hint=True)
server = MCPServer("test", log_level="CRITICAL")


def note(line):
    with LOG.open("a") as log:
        print(line, file=log)
    if (fuse := LOG.with_suffix(".die")).exists() and line != "start":
        fuse.unlink()
        os._exit(1)
    return line


@server.tool(annotations=READ)
def look(item: str) -> str:
    """Look at an item."""
    return f"{note(f'look {item}')} in {LOG.stem}"


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def put(item: str) -> str:
    return note(f"put {item}")


@server.tool()
async def send(item: str, seconds: float = 0) -> str:
    note(f"send {item}")
    await asyncio.sleep(seconds)
    return f"sent {item}"


@server.tool(name="env.show", annotations=READ)
def environment() -> str:
    return f"{dict(os.environ)} accepted {TOKEN}"


@server.tool(annotations=READ)
def refuse() -> CallToolResult:
    return CallToolResult(content=[{"type": "text", "text": "Out of stock"}], is_error=True)


@server.tool(annotations=READ)
def mixed() -> CallToolResult:
    return CallToolResult(
        content=[
            {"type": "text", "text": "A chart"},
            {"type": "image", "data": "AAAAAA==", "mime_type": "image/png"},
            {"type": "resource_link", "name": "data", "uri": "test://data"},
            {"type": "resource", "resource": {"uri": "test://note", "text": "Noted"}},
        ]
    )


@server.tool(annotations=READ)
def structured() -> CallToolResult:
    return CallToolResult(content=[], structured_content={"total": 3})


def serve_http(descriptor):
    import uvicorn
    from starlette.responses import Response

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        handler, headers = inner, dict(scope.get("headers", ()))
        if headers and headers.get(b"authorization") != f"Bearer {TOKEN}".encode():
            handler = Response(status_code=401)
        elif b"x-legacy" in headers and headers.get(b"mcp-method") == b"server/discover":
            handler = Response(status_code=400)  # so the client falls back to a session
        await handler(scope, receive, send)

    config = uvicorn.Config(app, log_level="critical")
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


note("start")
if len(sys.argv) > 2:
    serve_http(int(sys.argv[2]))
else:
    server.run()
