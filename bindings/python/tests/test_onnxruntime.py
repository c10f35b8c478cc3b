"""The stock ONNX Runtime wheel on a pool. MINILM_ONNX names Xenova/all-MiniLM-L6-v2's model."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import device_arena.onnxruntime
from device_arena import Pool

MIB = 1 << 20


def open_session(pool: Pool | None) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 2, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if pool:
        device_arena.onnxruntime.use(pool, options)
    return onnxruntime.InferenceSession(os.environ["MINILM_ONNX"], options)


def embed(session: onnxruntime.InferenceSession, batch: int, length: int) -> np.ndarray:
    ids = np.random.default_rng(0).integers(1000, 30_000, (batch, length))
    inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    return session.run(None, inputs)[0]


@pytest.fixture(scope="module")
def expected() -> np.ndarray:
    return embed(open_session(None), 2, 32)


def test_outputs_are_identical_before_and_after_a_refusal(expected: np.ndarray) -> None:
    pool = Pool()
    session = open_session(pool)
    weights = pool.stats().live_bytes
    assert weights > 32 * MIB
    assert np.array_equal(embed(session, 2, 32), expected)

    pool.set_limit(weights + 16 * MIB)
    with pytest.raises(Exception, match="bad_alloc"):
        embed(session, 16, 512)
    with ThreadPoolExecutor(3) as threads:
        outputs = list(threads.map(embed, [session] * 6, [2] * 6, [32] * 6))
    assert all(np.array_equal(output, expected) for output in outputs)

    del session, outputs
    pool.trim()
    assert (pool.stats().held_bytes, pool.stats().failures) == (0, 1)


def test_a_refusal_can_have_the_pools_figures() -> None:
    pool = Pool()
    session, explained = open_session(pool), device_arena.onnxruntime.explain_refusals
    pool.set_limit(pool.stats().live_bytes + 16 * MIB)
    with pytest.raises(MemoryError, match=r"cannot allocate .* is live .* limit"), explained(pool):
        embed(session, 16, 512)
    with pytest.raises(ValueError, match="missing"), explained(pool):
        session.run(None, {})


def test_each_session_keeps_its_own_pool_or_none(expected: np.ndarray) -> None:
    pools = [Pool(), Pool()]
    sessions = [*map(open_session, pools), open_session(None)]
    for session, used in zip(sessions, ([True, False], [False, True], [False, False]), strict=True):
        before = [pool.stats().allocations for pool in pools]
        assert np.array_equal(embed(session, 2, 32), expected)
        assert [pool.stats().allocations > n for pool, n in zip(pools, before, strict=True)] == used


def test_options_must_be_options() -> None:
    with pytest.raises(TypeError, match="SessionOptions"):
        device_arena.onnxruntime.use(Pool(), onnxruntime.RunOptions())


def test_a_session_and_its_output_outlive_the_pool(run_python: Callable[..., str]) -> None:
    program = """
        import os, numpy, onnxruntime, device_arena, device_arena.onnxruntime
        options = onnxruntime.SessionOptions()
        device_arena.onnxruntime.use(device_arena.Pool(trim_after=0.001), options)
        session = onnxruntime.InferenceSession(os.environ["MINILM_ONNX"], options)
        ids = numpy.ones((1, 4), numpy.int64)
        [output] = session.run(None, {it.name: ids for it in session.get_inputs()})
        print(output.shape)
    """
    assert run_python(program) == "(1, 4, 384)\n"
