"""An MCP server on stdio with that many tools: python -m benchmarks.wide.lookups TOOLS"""

import sys

from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations


async def lookup(index: int, section: str = "", exact: bool = False) -> str:
    """Return a document."""
    return f"document {index}"


if __name__ == "__main__":
    server = MCPServer("lookups", log_level="CRITICAL")
    for number in range(int(sys.argv[1])):
        hints = ToolAnnotations(read_only_hint=True)
        server.tool(name=f"lookup{number}", annotations=hints)(lookup)
    server.run()
