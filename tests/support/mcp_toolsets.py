"""Toolsets of the MCP server that the tests run."""

import subprocess
import sys

from onceward.toolsets import MCP
from tests.support.toolsets import ROOT

SCRIPT = ROOT / "tests/support/mcp_server.py"
TOKEN = "tok-0123456789abcdef"
AUTH = {"Authorization": f"Bearer {TOKEN}"}


def stdio(log, **options):
    return MCP([sys.executable, SCRIPT, log], **options)


def lines(log):
    return log.read_text().splitlines()


def serve(log, listener):
    descriptor = listener.fileno()
    return subprocess.Popen([sys.executable, SCRIPT, log, str(descriptor)], pass_fds=[descriptor])
