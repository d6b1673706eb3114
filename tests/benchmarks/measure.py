"""What one command costs."""

import os
import shlex
import subprocess
import tempfile
import time
from typing import NamedTuple


class BenchmarkError(Exception):
    """No honest figure can be given."""


class Usage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    # Of the largest process, if the command starts several.
    peak_bytes: float


def measure(command):
    """Linux starts a child's peak memory at its parent's, so this process must stay small: it holds no data."""
    command = list(map(str, command))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CANNSTREAM_")}
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as child:
            _, status, used = os.wait4(child.pid, 0)
            wall_seconds = time.perf_counter() - began
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            output.seek(0)
            said = output.read()[-2000:].decode(errors="replace")
            raise BenchmarkError(f"{shlex.join(command)} exited with status {child.returncode}\n{said}".strip())
    return Usage(wall_seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
