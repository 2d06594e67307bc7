"""Wait for work in ways that Ctrl-C or the backend's death can cut short."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import uvloop

from harness.interrupts import start_thread, stop_signals

T = TypeVar("T")


def run_interruptibly(main: Coroutine[Any, Any, T]) -> T:
    """Run `main` in an event loop. The first stop signal cancels it, and later ones are ignored.

    Raises `KeyboardInterrupt` once the cancelled coroutine has cleaned up.
    """

    async def supervise() -> T:
        task = asyncio.create_task(main)
        for signum in stop_signals():
            asyncio.get_running_loop().add_signal_handler(
                signum, lambda: task.cancelling() or task.cancel()
            )
        return await task

    try:
        return uvloop.run(supervise())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def guarded(work: Coroutine[Any, Any, T], *guards: Coroutine[Any, Any, NoReturn]) -> T:
    """Return the result of `work`, unless a guard raises first. Leaves no task running."""
    main = asyncio.create_task(work)
    tasks = [main, *map(asyncio.create_task, guards)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        await cancel_all(*tasks)


async def cancel_all(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def first_error() -> Iterator[None]:
    """Raise the first error of a `TaskGroup` in the block, rather than the whole group."""
    try:
        yield
    except ExceptionGroup as errors:
        with first_error():
            raise errors.exceptions[0] from None


async def in_thread(function: Callable[[], T]) -> T:
    """Call `function` in a thread that the event loop can end without waiting for."""
    future: concurrent.futures.Future[T] = concurrent.futures.Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = start_thread(work)
    try:
        return await asyncio.wrap_future(future)
    finally:
        if future.done():
            thread.join()
