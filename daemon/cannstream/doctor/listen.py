"""Checks the address at which the daemon serves its metrics."""

import asyncio
import errno
import socket
from contextlib import closing
from typing import Any

from cannstream.doctor.result import Grade, Result

_ANSWER_SECONDS = 3.0
_MOST_BYTES = 1 << 20


def check_listen(listen: tuple[str, int], *, daemon_runs: bool) -> Result:
    host, port = listen
    try:
        [(family, *_, address), *_] = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
    except (OSError, UnicodeError):
        return Result(Grade.FAIL, "listen", f"the host of {listen} does not resolve", "correct --listen")
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        if error.errno == errno.EADDRINUSE and daemon_runs and asyncio.run(_is_cannstream(address)):
            return Result(Grade.OK, "listen", f"{listen} is held by a running daemon")
        fix = {
            errno.EADDRINUSE: f"stop what holds it (ss -ltnp 'sport = :{port}' names it), or choose another --listen",
            errno.EACCES: "give --listen a port above 1023",
        }.get(error.errno or 0, "give --listen an address of this machine, or :PORT for all of them")
        return Result(Grade.FAIL, "listen", f"{listen}: {error.strerror}", fix)
    return Result(Grade.OK, "listen", f"{listen} is free")


async def _is_cannstream(address: tuple[Any, ...]) -> bool:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            reader, writer = await asyncio.open_connection(*address[:2], limit=_MOST_BYTES)
            with closing(writer):
                writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
                await reader.readuntil(b"# TYPE cannstream_")
    except (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        return False
    return True
