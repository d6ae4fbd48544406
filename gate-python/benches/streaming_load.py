"""A lean client for streamed completions, and the CPU time of the servers that answer it."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping

import psutil


async def events(port: int, key: str, path: str, body: Mapping[str, object]) -> AsyncIterator[int]:
    """How many events each read of the socket has brought, if any."""
    payload = json.dumps({**body, "model": "m", "stream": True})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(
        f"POST {path} HTTP/1.1\r\nhost: bench\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(payload)}\r\n"
        f"connection: close\r\n\r\n{payload}".encode()
    )
    try:
        if b" 200 " not in (status := await reader.readline()):
            raise SystemExit(f"{status!r}: {await reader.read(2000)!r}")
        # An event can be split between two reads.
        tail, mark = b"", b'"choices"'
        while data := await reader.read(1 << 16):
            if count := (tail + data).count(mark):
                yield count
            tail = (tail + data)[1 - len(mark) :]
    finally:
        writer.close()


async def count_events(
    port: int, keys: Iterable[str], path: str, body: Mapping[str, object]
) -> int:
    """Runs a stream for each key, all at once."""

    async def count(key: str) -> int:
        return sum([count async for count in events(port, key, path, body)])

    return sum(await asyncio.gather(*map(count, keys)))


def cpu_seconds(process_ids: Iterable[int]) -> float:
    """To the nanosecond, where a process's own counters move in hundredths of a second."""
    # Linux names a process's CPU clock after its id, as `clock_getcpuclockid` does.
    return sum(time.clock_gettime(~process_id << 3 | 2) for process_id in process_ids)


def with_children(process_id: int) -> list[int]:
    children = psutil.Process(process_id).children(recursive=True)
    return [process_id, *(child.pid for child in children)]
