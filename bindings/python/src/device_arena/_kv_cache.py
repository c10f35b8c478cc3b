"""The KV cache and its sequences. docs/kv-cache.md explains how they work."""

import array
import contextlib
import ctypes
import dataclasses
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, c_size_t, c_uint32, c_void_p
from typing import NoReturn

from . import _arguments, _dlpack, _waiting
from ._arguments import Size, Time, c_string, count
from ._handle import PoolHandle, SequenceHandle, sequence_handles
from ._library import AdmitOptions, KvFigures, KvOptions, Prompt, library, read_size
from ._plane import Plane
from ._pool import Pool

_NO_BLOCK = 2**32 - 1
_NOT_ZEROED = 2


@dataclasses.dataclass(frozen=True)
class KvStats:
    """A cache's figures at one moment."""

    live_blocks: int
    """The blocks that sequences use. Only these are live bytes of the pool."""
    idle_blocks: int
    """The blocks that are kept only for later lookups."""
    spare_blocks: int
    """The blocks that have memory and no contents."""
    prompt_tokens: int
    """The tokens of all prompts that were looked up."""
    hit_tokens: int
    """Those of them that were found."""
    evictions: int
    """The cached blocks that were given up for memory."""
    lower_hit_tokens: int
    """Those of the hits that came from a lower tier."""
    spills: int
    """The blocks that were copied to the lower tier."""


class KvCache:
    """A language model's keys and values, in shared blocks under a pool's limit.

    >>> cache = KvCache(Pool(limit="1GiB"), planes=60, token_bytes=768)
    >>> prompt = list(range(1000))
    >>> with cache.lookup(prompt) as first:
    ...     first.grow(len(prompt) - len(first))  # and write their keys and values
    ...     first.publish(prompt)
    >>> len(cache.lookup(prompt))
    992

    Args:
        planes: A plane is one layer's keys, or its values.
        token_bytes: A token's bytes in each plane, or a list with an entry for each.
        block_tokens: The tokens in a block.
        max_blocks: Bounds the blocks. Without it or a limit, idle ones keep to a quarter of memory.
        zeroed: Whether unwritten slots read as zeros. Otherwise they hold left-overs.
        window: The most earlier tokens that a token attends to. A hit needs only those, and a
            sequence forgets the others as it grows.
        keep_first: So many tokens at the start of each sequence are never forgotten.
        spill_to: A cache of the same sizes, which gets the blocks that this one evicts.
        null_block: Whether the block of zeros is made at once, and not with the first plane.
        save_prefixes: Whether idle prefixes are saved when the pool sleeps. Otherwise they go to
            `spill_to`, or are lost.
    """

    def __init__(
        self,
        pool: Pool,
        planes: int,
        token_bytes: int | list[int],
        *,
        block_tokens: int = 16,
        max_blocks: int | None = None,
        zeroed: bool = True,
        window: int | None = None,
        keep_first: int = 0,
        spill_to: "KvCache | None" = None,
        null_block: bool = False,
        save_prefixes: bool = False,
    ) -> None:
        if not isinstance(pool, Pool):
            raise TypeError(f"pool is {pool!r}, which is not a Pool")
        if not isinstance(spill_to, KvCache | None):
            raise TypeError(f"spill_to is {spill_to!r}, which is not a KvCache")
        planes = count(planes, "planes", 1)
        sizes = token_bytes if isinstance(token_bytes, list | tuple) else [token_bytes] * planes
        if len(sizes) != planes:
            raise ValueError(f"token_bytes has {len(sizes)} entries for {planes} planes")
        self._token_bytes = [count(size, "token_bytes", 1) for size in sizes]
        options = KvOptions(
            block_tokens=count(block_tokens, "block_tokens", 1),
            max_blocks=0 if max_blocks is None else count(max_blocks, "max_blocks", 1),
            zeroed=0 if zeroed else _NOT_ZEROED,
            window=0 if window is None else count(window, "window", 1),
            keep_first=count(keep_first, "keep_first"),
            spill_to=spill_to._handle if spill_to else None,
            null_block=bool(null_block),
            save_prefixes=bool(save_prefixes),
            plane_token_bytes=(c_size_t * planes)(*self._token_bytes),
        )
        self._handle: c_void_p = c_void_p()
        library.da_kv_cache_create(pool._handle, planes, 0, options, self._handle)
        weakref.finalize(self, library.da_kv_cache_destroy, self._handle).atexit = False
        self._pool, self._lower, self._block_tokens = pool, spill_to, int(options.block_tokens)
        self._stride = read_size(library.da_kv_cache_block_stride, self._handle)
        # The address of block 0, once a token has been located. Asking for it makes the null block.
        self._origin = 0

    @property
    def block_tokens(self) -> int:
        """The tokens in a block."""
        return self._block_tokens

    @property
    def null_block(self) -> int | None:
        """The number of the block of zeros, which pads tables. None until a plane is asked for."""
        block = c_uint32()
        library.da_kv_cache_null_block(self._handle, block)
        return None if block.value == _NO_BLOCK else block.value

    def lookup(
        self, prompt: Iterable[int] = (), name_space: str = "", *, running: bool = False
    ) -> "Sequence":
        """A sequence with the longest cached prefix: whole blocks, and never the last token.

        Name spaces share nothing, so give one to each tenant or adapter. Unless it is for work
        that is `running` already, the sequence gets no room that an earlier request is waiting for.
        """
        return self.lookup_all([self], prompt, name_space, running=running)[0]

    def peek(self, prompt: Iterable[int], name_space: str = "") -> int:
        """The length that `lookup` would find. It changes no figure and no order of eviction."""
        return self.peek_all([self], prompt, name_space)

    @staticmethod
    def lookup_all(
        caches: list["KvCache"],
        prompt: Iterable[int],
        name_space: str = "",
        *,
        running: bool = False,
    ) -> list["Sequence"]:
        """A sequence in each cache, all with the longest prefix that every cache can serve."""
        places, found = sequence_handles(len(caches))
        asked = _prompt(prompt, name_space)
        asked.running = bool(running)
        library.da_prompt_lookup(asked, _handles(caches), len(caches), places)
        return [Sequence(cache, it) for cache, it in zip(caches, found, strict=True)]

    @staticmethod
    def peek_all(caches: list["KvCache"], prompt: Iterable[int], name_space: str = "") -> int:
        """The length that `lookup_all` would find."""
        length = c_size_t()
        library.da_prompt_peek(_prompt(prompt, name_space), _handles(caches), len(caches), length)
        return length.value

    def admit(
        self,
        prompt: Iterable[int],
        tokens: int,
        *,
        name_space: str = "",
        reserve: Size = 0,
        under: Pool | None = None,
        wait: Time = 0,
    ) -> tuple[Pool, "Sequence"]:
        """A child pool for a request, and a sequence with the cached prefix. All or nothing.

        The sequence has room that nobody else can take until it is closed. Its blocks count as the
        child's.

        Args:
            tokens: The length that the sequence is to reach, the prompt included.
            reserve: More room for the child's own tensors, as in `Pool.child`.
            under: The child's parent, such as a tenant: the cache's pool, or one within that.
            wait: How long this call waits for room. A coroutine uses `admit_async` instead.

        Raises:
            OutOfMemoryError: There was no room in time. `is_temporary` says if there ever can be.
        """
        request, [sequence] = self.admit_all(
            [self], prompt, tokens, name_space=name_space, reserve=reserve, under=under, wait=wait
        )
        return request, sequence

    async def admit_async(
        self,
        prompt: Iterable[int],
        tokens: int,
        *,
        name_space: str = "",
        reserve: Size = 0,
        under: Pool | None = None,
    ) -> tuple[Pool, "Sequence"]:
        """As `admit`, but waits in asyncio. A task that is cancelled leaves the line."""
        request, [sequence] = await self.admit_all_async(
            [self], prompt, tokens, name_space=name_space, reserve=reserve, under=under
        )
        return request, sequence

    @staticmethod
    def admit_all(
        caches: list["KvCache"],
        prompt: Iterable[int],
        tokens: int,
        *,
        name_space: str = "",
        reserve: Size = 0,
        under: Pool | None = None,
        wait: Time = 0,
    ) -> tuple[Pool, list["Sequence"]]:
        """As `admit`, with a sequence in each cache, as `lookup_all` gives."""
        admission = _Admission(caches, _prompt(prompt, name_space), tokens, reserve, under)
        timeout = _arguments.milliseconds(wait, "wait")
        begin, tidy = admission.begin, admission.tidy
        served = _waiting.block(begin, len(caches), timeout, tidy) if timeout else None
        # After a timeout, the last attempt says what is in the way.
        return admission.adopt(served or admission.attempt())

    @staticmethod
    async def admit_all_async(
        caches: list["KvCache"],
        prompt: Iterable[int],
        tokens: int,
        *,
        name_space: str = "",
        reserve: Size = 0,
        under: Pool | None = None,
    ) -> tuple[Pool, list["Sequence"]]:
        """As `admit_all`, but waits in asyncio."""
        admission = _Admission(caches, _prompt(prompt, name_space), tokens, reserve, under)
        return admission.adopt(await _waiting.suspend(admission.begin, len(caches), admission.tidy))

    def plane(
        self, plane: int, dtype: object = "uint8", shape: tuple[int, ...] | None = None
    ) -> Plane:
        """A plane to read and write by a sequence's positions, as in `plane[sequence, 5:9]`.

        Args:
            dtype: A type of PyTorch's or NumPy's, or its name.
            shape: Of one token, such as `(heads, head_size)`. By default it is flat.
        """
        return Plane(self, plane, dtype, self.raw_plane(plane, dtype, shape))

    def raw_plane(
        self, plane: int, dtype: object = "uint8", shape: tuple[int, ...] | None = None
    ) -> _dlpack.View:
        """A plane's whole range of addresses, for a kernel that goes by block tables.

        `torch.from_dlpack` makes a tensor of it, indexed by block, place in the block, and `shape`.
        It never moves. **Only the blocks in a sequence's table have memory**: to read any other, as
        printing or copying the tensor does, can crash the process.
        """
        address, (_, size) = self._base(plane), _dlpack.describe(dtype)
        token_bytes = self._token_bytes[plane]
        token = tuple(count(it, "shape") for it in shape or [token_bytes // size])
        if math.prod(token) * size != token_bytes or address % size:
            raise ValueError(f"{token} of {dtype} does not fit a token's {token_bytes} bytes")
        blocks = read_size(library.da_kv_cache_block_count, self._handle)
        strides = (self._stride // size, *(math.prod(token[at:]) for at in range(len(token) + 1)))
        dims = (blocks, self.block_tokens, *token)
        return _dlpack.View(self, self._pool.device, address, dtype, dims, strides)

    def _base(self, plane: int) -> int:
        base = c_void_p()
        library.da_kv_cache_plane(self._handle, count(plane, "plane"), base)
        return base.value or 0

    def _blocks(self, blocks: range) -> _dlpack.View:
        """The bytes of each of these located blocks, in which the planes follow one another."""
        address, size = self._origin + blocks.start * self._stride, sum(self._token_bytes)
        shape = (len(blocks), size * self.block_tokens)
        return _dlpack.View(self, self._pool.device, address, "uint8", shape, (self._stride, 1))

    def available_blocks(self) -> int:
        """The blocks that sequences could take now, by eviction too."""
        return read_size(library.da_kv_cache_available_blocks, self._handle)

    def use_on(self, stream: int) -> None:
        """Prepares the cache for work on a CUDA stream other than the default one.

        `stream` is a handle such as `torch.cuda.Stream().cuda_stream`. PyTorch never destroys its
        streams. Any other library's must outlive the pool.
        """
        library.da_kv_cache_use_on(self._handle, count(stream, "stream"))

    def clear(self, name_space: str | None = None) -> None:
        """Forgets the prefixes of one name space, or of all, in every tier."""
        if name_space is None:
            library.da_kv_cache_clear(self._handle)
        else:
            library.da_kv_cache_clear_name_space(self._handle, c_string(name_space, "name_space"))

    def stats(self) -> KvStats:
        """The current figures."""
        stats = KvFigures()
        library.da_kv_cache_get_stats(self._handle, stats)
        return KvStats(**{it.name: getattr(stats, it.name) for it in dataclasses.fields(KvStats)})

    def __reduce__(self) -> NoReturn:
        raise TypeError("a KvCache cannot be copied or pickled")


class Sequence:
    """The keys and values of one request's tokens. `KvCache.lookup` makes one.

    Its blocks are freed by `close`, at the end of a `with` block, or when it is dropped.
    """

    def __init__(self, cache: KvCache, handle: SequenceHandle) -> None:
        self._cache, self._handle, self._lock = cache, handle, threading.RLock()

    @contextlib.contextmanager
    def _held(self) -> Iterator[c_void_p]:
        """The handle, for one thread at a time."""
        with self._lock:
            if not self._handle:
                raise ValueError("the sequence is closed")
            yield self._handle

    def _read(self, function: Callable[..., object]) -> int:
        with self._held() as handle:
            return read_size(function, handle)

    def __len__(self) -> int:
        """The number of tokens, forgotten ones included."""
        return self._read(library.da_sequence_len)

    @property
    def start(self) -> int:
        """The position after the last token that has been forgotten, or 0."""
        return self._read(library.da_sequence_start)

    @property
    def left_out(self) -> int:
        """The tokens of the forgotten blocks that `table` leaves out."""
        return self._read(library.da_sequence_left_out)

    def table(self) -> list[int]:
        """The number of each block, in order. Those that have been forgotten are left out."""
        table, length = POINTER(c_uint32)(), c_size_t()
        with self._held() as handle:
            library.da_sequence_table(handle, table, length)
            return list(table[: length.value])

    def locate(self, position: int, *, write: bool = False) -> tuple[int, int]:
        """The block of a token and its place there, with which to index a raw plane.

        The tokens that `grow` has just added can be written at once. Before changing any other,
        pass `write=True`: a block that is shared or published is then copied first.
        """
        find = library.da_sequence_token_mut if write else library.da_sequence_token
        token = c_void_p()
        with self._held() as handle:
            find(handle, 0, count(position, "position"), token)
            cache, place = self._cache, position % self._cache.block_tokens
            address = (token.value or 0) - place * cache._token_bytes[0]
            if not cache._origin:
                left_out = self.left_out if position >= self.start else 0
                block = self.table()[(position - left_out) // cache.block_tokens]
                cache._origin = address - block * cache._stride
        return (address - cache._origin) // cache._stride, place

    def room(self) -> int:
        """The most tokens that `grow` would add now."""
        return self._read(library.da_sequence_room)

    def grow(self, tokens: int) -> None:
        """Adds tokens that are this sequence's alone: all, or none and an `OutOfMemoryError`."""
        self.grow_all([(self, tokens)])

    @staticmethod
    def grow_all(batch: list[tuple["Sequence", int]]) -> None:
        """Grows each sequence by its number of tokens, or none of them."""
        tokens = (c_size_t * len(batch))(*(count(tokens, "tokens") for _, tokens in batch))
        sequences = [sequence for sequence, _ in batch]
        with contextlib.ExitStack() as stack:
            for sequence in sorted(sequences, key=id):
                stack.enter_context(sequence._held())
            handles = (c_void_p * len(batch))(*(it._handle for it in sequences))
            library.da_sequence_grow_all(handles, tokens, len(batch))

    def publish(self, tokens: Iterable[int]) -> None:
        """Lets later lookups find the whole blocks of these first tokens, which must be written.

        Raises:
            ValueError: They differ from those that the sequence was looked up with.
        """
        ids = _tokens(tokens)
        with self._held() as handle:
            library.da_sequence_publish(handle, ids, len(ids))

    def deduplicate(self) -> int:
        """Swaps its blocks for equal ones that were published first, and gives their number."""
        return self._read(library.da_sequence_deduplicate)

    def fork(self) -> "Sequence":
        """A second sequence, which shares every block until one of the two writes it."""
        second = SequenceHandle()
        with self._held() as handle:
            library.da_sequence_fork(handle, second)
            return Sequence(self._cache, second)

    def truncate(self, length: int) -> None:
        """Drops the tokens from that position on."""
        with self._held() as handle:
            library.da_sequence_truncate(handle, count(length, "length"))

    def forget_before(self, position: int) -> None:
        """Forgets the earlier tokens, as a sliding window does. Positions stay as they are."""
        with self._held() as handle:
            library.da_sequence_forget_before(handle, count(position, "position"))

    def skip(self, tokens: int) -> None:
        """Adds tokens that are never written nor published, and forgets all earlier ones."""
        with self._held() as handle:
            library.da_sequence_skip(handle, count(tokens, "tokens"))

    def move_to(self, cache: KvCache) -> None:
        """Moves the sequence into a cache of the same sizes, which may be on another device."""
        with self._held() as handle:
            library.da_sequence_move_to(handle, _handles([cache])[0])
            self._cache = cache

    def close(self) -> None:
        """Frees the blocks that only this sequence has. Published ones stay in the cache."""
        with self._lock:
            self._handle.close()

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sequence cannot be copied or pickled; use fork")


class _Admission:
    """The arguments of an admission, as the library takes them."""

    def __init__(
        self, caches: list[KvCache], prompt: Prompt, tokens: int, reserve: Size, under: Pool | None
    ) -> None:
        handles = _handles(caches)
        if not caches:
            raise ValueError("caches is empty")
        if not isinstance(under, Pool | None):
            raise TypeError(f"under is {under!r}, which is not a Pool")
        self._caches = list(caches)
        self._parent = under or max((it._pool for it in caches), key=lambda it: len(it._lineage()))
        room = _arguments.size(reserve, "reserve", self._parent._device_memory(reserve))
        options = AdmitOptions(reserve=room, under=self._parent._handle)
        self._arguments = (prompt, handles, len(caches), count(tokens, "tokens"), options)
        self.tidy = functools.partial(self._parent._tidy, room)
        self.begin = functools.partial(library.da_prompt_begin_admission, *self._arguments)

    def attempt(self) -> _waiting.Served:
        request, (places, sequences) = PoolHandle(), sequence_handles(len(self._caches))
        library.da_prompt_admit(*self._arguments, request, places)
        return request, sequences

    def adopt(self, served: _waiting.Served) -> tuple[Pool, list[Sequence]]:
        request, handles = served
        sequences = [Sequence(*it) for it in zip(self._caches, handles, strict=True)]
        return self._parent._adopt_child(request), sequences


def _handles(caches: list[KvCache]) -> "ctypes.Array[c_void_p]":
    if strangers := [it for it in caches if not isinstance(it, KvCache)]:
        raise TypeError(f"{strangers[0]!r} is not a KvCache")
    return (c_void_p * len(caches))(*(cache._handle for cache in caches))


def _tokens(tokens: Iterable[int]) -> "ctypes.Array[c_uint32]":
    try:
        ids = array.array("I", tokens.tolist() if hasattr(tokens, "tolist") else list(tokens))
    except OverflowError:
        raise ValueError("a token is not between 0 and 2**32") from None
    return (c_uint32 * len(ids)).from_buffer(ids)


def _prompt(tokens: Iterable[int], name_space: str) -> Prompt:
    ids = _tokens(tokens)
    return Prompt(tokens=ids, len=len(ids), name_space=c_string(name_space, "name_space"))
