"""Spans in coroutines and generators: resumed_spans.py CASE."""

import asyncio
import inspect
import sys
import weakref

from cclscope import span


def tasks():
    @span("first")
    async def first():
        with span("inner"):
            await asyncio.sleep(0)
        return 1

    @span("second")
    async def second():
        await asyncio.sleep(0)
        raise KeyError(2)

    async def main():
        return await asyncio.gather(first(), second(), return_exceptions=True)

    assert inspect.iscoroutinefunction(first) and first.__name__ == "first"
    assert repr(asyncio.run(main())) == "[1, KeyError(2)]"


def cancelled():
    @span("first")
    async def first():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            return "cleaned up"

    async def main():
        task = asyncio.create_task(first())
        await asyncio.sleep(0)
        task.cancel()
        return await task

    assert asyncio.run(main()) == "cleaned up"


def generator():
    class Batch:
        pass

    @span("items")
    def items():
        try:
            yield (yield Batch())
        except KeyError:
            return "result"

    assert inspect.isgeneratorfunction(items)
    running = items()
    batch = weakref.ref(next(running))
    with span("consumer"):
        assert batch() is None, "the wrapper keeps the item alive"
    assert running.send(7) == 7
    try:
        running.throw(KeyError())
    except StopIteration as stop:
        assert stop.value == "result"


def async_generator():
    closed = []
    unfinished = []

    @span("items")
    async def items():
        try:
            await asyncio.sleep(0)
            yield 1
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def main():
        # The event loop closes it as it shuts down.
        unfinished.append(items())
        assert await unfinished[0].asend(None) == 1
        with span("consumer"):
            pass

    assert inspect.isasyncgenfunction(items)
    asyncio.run(main())
    assert closed == [True]


def out_of_order():
    async def first():
        with span("first"):
            await asyncio.sleep(0)

    async def second():
        with span("second"):
            await asyncio.sleep(0)
            with span("after"):
                pass

    async def main():
        await asyncio.gather(first(), second())

    asyncio.run(main())


globals()[sys.argv[1]]()
