"""asyncio tasks that wait for a reply that never comes."""

import asyncio
import os

from loop import FIXED, KIB, watched


async def request(reply):
    payload = os.urandom(16 * KIB)  # leaks
    await reply.wait()
    return payload


async def main():
    reply, pending = asyncio.Event(), set()
    if FIXED:
        reply.set()
    for _ in watched(16 * KIB):
        task = asyncio.create_task(request(reply))
        pending.add(task)
        task.add_done_callback(pending.discard)
        await asyncio.sleep(0)


asyncio.run(main())
