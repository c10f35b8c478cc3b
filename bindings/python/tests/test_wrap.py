"""Where a request's limit applies: `with` blocks, and `wrap` for what they cannot cover."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import fastapi
import pytest
import torch
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from test_service import MIB, mib, pool  # noqa: F401

from device_arena import Error, Pool

# ruff: noqa: F811


def is_limited() -> bool:
    try:
        mib(9)
    except torch.OutOfMemoryError:
        return True
    return False


def test_a_function_is_served_on_any_thread(pool: Pool) -> None:
    with pool.child(limit="8MiB") as request, ThreadPoolExecutor(4) as threads:
        wrapped = request.wrap(is_limited)
        assert list(threads.map(lambda it: it(), [wrapped, is_limited] * 8)) == [True, False] * 8
    assert (wrapped(), is_limited(), wrapped.__name__) == (True, False, "is_limited")
    with pytest.raises(TypeError, match="not a function"):
        request.wrap(7)


@pytest.mark.parametrize("form", ["object", "function", "lambda"])
def test_a_generator_is_served_and_its_caller_is_not(pool: Pool, form: str) -> None:
    def steps() -> Iterator[object]:
        try:
            with pool.label("inner"):
                sent = yield is_limited()
                with contextlib.suppress(KeyError):
                    yield sent, mib(1)
                yield is_limited()
        finally:
            at_close.append(is_limited())

    wrap, at_close = pool.child(limit="8MiB").wrap, []
    work = {"object": steps(), "function": steps, "lambda": lambda: steps()}[form]
    generator = wrap(work) if form == "object" else wrap(work)()
    assert (next(generator), is_limited()) == (True, False)
    with ThreadPoolExecutor(1) as threads:
        sent, _tensor = threads.submit(generator.send, 7).result()
        assert (sent, generator.throw(KeyError())) == (7, True)
        threads.submit(generator.close).result()
    assert at_close == [True]
    assert '1 block: "inner"' in pool.report()
    assert inspect.isgeneratorfunction(wrap(steps))


def test_coroutines_and_their_generators_are_served(pool: Pool) -> None:
    async def steps() -> AsyncIterator[bool]:
        try:
            with pool.label("inner"):
                while True:
                    yield await once()
        finally:
            at_close.append(is_limited())

    async def once() -> bool:
        return await asyncio.to_thread(is_limited) and is_limited()

    async def main() -> None:
        assert [await wrap(once)(), await wrap(once()), await once()] == [True, True, False]
        for generator in (wrap(steps)(), wrap(steps())):
            assert (await anext(generator), is_limited()) == (True, False)
            assert await asyncio.ensure_future(anext(generator))
            await generator.aclose()
        left.append(wrap(steps()))
        await anext(left[0])
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(wrap(asyncio.sleep)(60), 0.01)

    wrap, at_close, left = pool.child(limit="8MiB").wrap, [], []
    asyncio.run(main())
    assert at_close == [True] * 3


@pytest.mark.parametrize("ending", [list, lambda it: it.close(), lambda _: None])
def test_a_generator_keeps_the_reservation_until_it_ends(pool: Pool, ending: type) -> None:
    with pool.child(reserve="40MiB") as request:
        generators = [request.wrap(it for it in range(3))]
    assert pool.available() == 24 * MIB
    ending(generators.pop())
    assert pool.available() == 64 * MIB


def test_a_generator_that_is_dropped_unstarted_lets_go_of_its_pool(pool: Pool) -> None:
    pool.child(reserve="40MiB").wrap(it for it in range(3))
    assert pool.available() == 64 * MIB


def test_a_function_keeps_the_reservation_until_it_has_run(pool: Pool) -> None:
    with pool.child(reserve="40MiB") as request:
        later = request.wrap(pool.available)
    assert (later(), pool.available()) == (24 * MIB, 64 * MIB)


def test_a_block_that_has_ended_applies_nowhere(pool: Pool) -> None:
    variables = [contextvars.ContextVar(str(it)) for it in range(300)]
    with pool.child(limit="8MiB"), pool.label("ended"):
        copy = contextvars.copy_context()
        for variable in variables:
            copy.run(variable.set, b"12345678")
        assert copy.run(is_limited)
    _kept = copy.run(mib, 9)
    assert "ended" not in pool.report()


def test_threads_in_blocks_of_one_pool_each_end_their_own(pool: Pool) -> None:
    tenant, entered, left = pool.child(limit="8MiB"), threading.Event(), threading.Event()

    def stay() -> bool:
        with tenant:
            entered.set()
            return left.wait(60) and is_limited()

    with ThreadPoolExecutor(1) as threads:
        with tenant:
            other = threads.submit(stay)
            entered.wait(60)
        left.set()
        assert (is_limited(), other.result()) == (False, True)


def test_a_block_that_is_left_in_another_context_names_wrap(pool: Pool) -> None:
    def steps() -> Iterator[None]:
        with pool.child(limit="8MiB", reserve="8MiB"):
            yield

    generator = steps()
    next(generator)
    with pytest.raises(Error, match="wrap"):
        contextvars.copy_context().run(list, generator)
    assert (is_limited(), pool.available()) == (False, 64 * MIB)


def test_fastapi_keeps_the_limit_under_wrap_and_says_so_without(pool: Pool) -> None:
    def steps() -> Iterator[str]:
        return (f"{is_limited()} " for _ in range(3))

    def in_block() -> Iterator[Pool]:
        with pool.child(limit="8MiB") as request:
            yield request

    app = fastapi.FastAPI()
    app.get("/wrapped")(lambda: StreamingResponse(pool.child(limit="8MiB").wrap(steps())))
    app.get("/depends", dependencies=[fastapi.Depends(in_block)])(is_limited)
    assert TestClient(app).get("/wrapped").text == "True True True "
    with pytest.raises(Error, match="wrap"):
        TestClient(app).get("/depends")
