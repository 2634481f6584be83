"""Run a command, and print its exit status, seconds, peak megabytes and last output as JSON.

python -S launch.py pipe|pty COMMAND...

A child's peak memory starts from its parent's, which is why this parent is so small.
"""

import fcntl
import json
import os
import struct
import sys
import termios
import time
from contextlib import suppress

if __name__ == "__main__":
    mode, *command = sys.argv[1:]
    ours, theirs = os.openpty() if mode == "pty" else os.pipe()
    if mode == "pty":
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    redirections = [(os.POSIX_SPAWN_DUP2, theirs, descriptor) for descriptor in (1, 2)]
    environment = os.environ | {"TERM": "xterm-256color"}
    start, tail = time.perf_counter(), b""
    process = os.posix_spawn(command[0], command, environment, file_actions=redirections)
    os.close(theirs)
    with suppress(OSError):  # How a terminal says that its other end has closed.
        while data := os.read(ours, 1 << 16):
            tail = (tail + data)[-2000:]
    _, status, usage = os.wait4(process, 0)
    seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    print(json.dumps([code, seconds, usage.ru_maxrss / 1024, tail.decode(errors="replace")]))
