#!/bin/bash
# Python with asyncio, subprocesses and each way to start multiprocessing.
# case: needs=python3 bypass timeout=60
. "$GUESTS/apps/apps.bash"

cat >main.py <<'END'
import asyncio
import multiprocessing

async def shout(reader, writer):
    writer.write((await reader.read()).upper())
    writer.close()

async def ask(text):
    reader, writer = await asyncio.open_connection("127.0.0.1", 8000)
    writer.write(text)
    writer.write_eof()
    reply = await reader.read()
    writer.close()
    return reply == text.upper()

async def main():
    async with await asyncio.start_server(shout, "127.0.0.1", 8000):
        print(all(await asyncio.gather(*(ask(b"ab" * 4**n) for n in range(10)))))
    child = await asyncio.create_subprocess_exec("rev", stdin=-1, stdout=-1)
    print(await child.communicate(b"stressed\n"), child.returncode)

if __name__ == "__main__":
    asyncio.run(main())
    for method in "fork", "forkserver", "spawn":
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, sum(pool.map(abs, range(-100, 0))))
END
# The helpers of multiprocessing end a moment after it, and hold this pipe until then.
python3 main.py | cat
