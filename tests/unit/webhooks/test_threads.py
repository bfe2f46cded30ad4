"""When a webhook counts as out of threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rayconcile.webhook.calls import Caller, Failure
from rayconcile.webhook.threads import LoopThreads, Threads


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def abandon(threads, function, count):
    calls = [asyncio.create_task(threads.run(function)) for _ in range(count)]
    await asyncio.sleep(0)
    for call in calls:
        call.cancel()
    await asyncio.wait(calls)


def test_hung_calls_take_no_thread_from_others_until_they_are_a_problem(release):
    async def main():
        threads = Threads("the validator v")
        await abandon(threads, release.wait, 255)
        together = threading.Barrier(8, timeout=60)
        outcomes = await asyncio.gather(*(threads.run(together.wait) for _ in range(8)))
        assert [error for _, error in outcomes] == [None] * 8
        assert threads.problem is None
        await abandon(threads, release.wait, 1)
        assert threads.problem == "the validator v has 256 calls that have not returned"
        release.set()
        await until(lambda: threads.problem is None)
        assert await threads.run(int) == (0, None)

    asyncio.run(main())


def test_a_system_that_refuses_a_thread_is_a_problem_until_a_call_returns(release, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def main():
        caller = Caller("the mutator m", 60)
        await abandon(caller.threads, release.wait, 1)
        with monkeypatch.context() as limited, pytest.raises(Failure, match="no thread left"):
            limited.setattr(threading.Thread, "start", refuse)
            await caller.call(int)
        assert caller.threads.problem == "the system has no thread left for the mutator m"
        release.set()
        await until(lambda: caller.threads.problem is None)

    asyncio.run(main())


def test_calls_that_hold_all_of_the_loops_threads_are_a_problem(release):
    async def main():
        loop, now = asyncio.get_running_loop(), [0]
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait, 60)
        shared = LoopThreads(lambda: now[0])
        watching = asyncio.create_task(shared.watch())
        await asyncio.sleep(0)
        assert shared.problem is None
        now[0] = 31
        assert "asyncio.to_thread" in shared.problem
        release.set()
        await until(lambda: shared.problem is None)
        watching.cancel()

    asyncio.run(main())
