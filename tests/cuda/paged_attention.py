"""Runs a paged-attention kernel in Triton on a KV cache, and compares it with plain attention.

usage: python paged_attention.py LIBRARY DEVICE

LIBRARY is libdevice_arena.so, and DEVICE is cuda:0 or cpu. Without a GPU, set TRITON_INTERPRET=1.
The kernels get only what the C interface gives: plane bases, the block stride, and the tables.
"""

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint32
from types import SimpleNamespace

import torch
import triton
import triton.language as tl

PLANES, HEADS, KV_HEADS, WIDTH, BLOCK_TOKENS = 4, 4, 2, 64, 16
# A token's 16-bit elements in one plane. The kernels use the second layer, in planes 2 and 3.
TOKEN = KV_HEADS * WIDTH
BLOCKS = 24
# The size that a captured graph would have: sequences, blocks of each, and new tokens.
ROWS, COLUMNS, NEW_TOKENS = 4, 16, 256


@triton.jit
def store(
    plane: tl.tensor,
    new: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    TOKEN: tl.constexpr,
) -> None:
    """Writes one new token to its slot."""
    token, element = tl.program_id(0), tl.arange(0, TOKEN)
    slot = tl.load(slots + token)
    if slot >= 0:
        place = slot // BLOCK_TOKENS * stride + slot % BLOCK_TOKENS * TOKEN
        tl.store(plane + place + element, tl.load(new + token * TOKEN + element))


@triton.jit
def attend(
    output: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    stride: tl.tensor,
    blocks: tl.tensor,
    row_starts: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    TOKEN: tl.constexpr,
) -> None:
    """One head of one sequence's last token, with a running softmax.

    Like the kernels of vLLM it reads whole blocks and masks only the scores, so NaN in a padded or
    forgotten block would reach the output.
    """
    row, head = tl.program_id(0), tl.program_id(1)
    slot, element = tl.arange(0, BLOCK_TOKENS), tl.arange(0, WIDTH)
    own = (row * tl.num_programs(1) + head) * WIDTH + element
    query = tl.load(queries + own).to(tl.float32)
    start, length = tl.load(starts + row), tl.load(lengths + row)
    first = tl.load(row_starts + row)
    highest, total, sums = -1e30, 0.0, tl.zeros([WIDTH], tl.float32)
    for index in range(tl.load(row_starts + row + 1) - first):
        block = tl.load(blocks + first + index).to(tl.int64)
        tile = block * stride + slot[:, None] * TOKEN + head // GROUP * WIDTH + element[None, :]
        scores = tl.sum(tl.load(keys + tile).to(tl.float32) * query[None, :], 1) * WIDTH**-0.5
        position = index * BLOCK_TOKENS + slot
        scores = tl.where((position >= start) & (position < length), scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores))
        weights, scale = tl.exp(scores - higher), tl.exp(highest - higher)
        sums = sums * scale + tl.sum(weights[:, None] * tl.load(values + tile).to(tl.float32), 0)
        highest, total = higher, total * scale + tl.sum(weights)
    tl.store(output + own, sums / tl.maximum(total, 1e-30))


library, device = ctypes.CDLL(sys.argv[1]), sys.argv[2]
library.da_last_error.restype = ctypes.c_char_p


def call(name: str, *arguments: object) -> None:
    words = [c_size_t(it) if isinstance(it, int) else it for it in arguments]
    if getattr(library, name)(*words) != 0:
        raise RuntimeError(library.da_last_error().decode())


def get(name: str, *arguments: object) -> int:
    """Calls a function whose last argument is its result, a pointer or a size."""
    result = c_size_t()
    call(name, *arguments, byref(result))
    return result.value


def words(*values: int) -> ctypes.Array[c_size_t]:
    return (c_size_t * len(values))(*values)


def struct(*fields: int) -> ctypes.Array[c_size_t]:
    """Each field of the structs that are used here is one word, and the first is their size."""
    return words(8 * (len(fields) + 1), *fields)


def open_cache(name: str, blocks: int = 0, window: int = 0, lower: int = 0) -> int:
    pool = get("da_pool_create", get("da_device_open", name.encode(), None), 32 << 20)
    zeroed, stream, keep_first, null_block = 1, 0, min(window, 4), 1
    plane_token_bytes, save_prefixes = 0, 0
    options = struct(
        BLOCK_TOKENS,
        blocks,
        zeroed,
        stream,
        window,
        keep_first,
        lower,
        null_block,
        plane_token_bytes,
        save_prefixes,
    )
    return get("da_kv_cache_create", pool, PLANES, 2 * TOKEN, options)


def second_layer(cache: int) -> list[torch.Tensor]:
    """Its keys and its values, each from its base to the end of the last block."""
    base = get("da_kv_cache_plane", cache, 0)
    size = get("da_kv_cache_block_count", cache) * get("da_kv_cache_block_stride", cache)
    if device == "cpu":
        whole = torch.frombuffer((ctypes.c_char * size).from_address(base), dtype=torch.half)
    else:
        described = {"shape": (size // 2,), "typestr": "<f2", "data": (base, False), "version": 2}
        whole = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=device)
    return [whole[(get("da_kv_cache_plane", cache, at) - base) // 2 :] for at in (2, 3)]


def tables(cache: int, sequences: list[int], new: list[int]) -> SimpleNamespace:
    sizes = {"padded": ROWS * COLUMNS, "lengths": ROWS, "indices": ROWS * COLUMNS}
    sizes |= {"indptr": ROWS + 1, "last_page_len": ROWS}
    arrays = {name: torch.empty(size, dtype=torch.int32) for name, size in sizes.items()}
    arrays["slots"] = torch.empty(NEW_TOKENS, dtype=torch.int64)
    places = struct(ROWS, COLUMNS, NEW_TOKENS, *(it.data_ptr() for it in arrays.values()), 0)
    call("da_kv_cache_write_tables", cache, words(*sequences), words(*new), len(new), places)
    return SimpleNamespace(**arrays)


def contents(tokens: list[int]) -> torch.Tensor:
    """Stands for a model: the keys and the values of each token."""
    each = [torch.randn(2, TOKEN, generator=torch.Generator().manual_seed(it)) for it in tokens]
    return torch.stack(each, 1).half()


def prefill(cache: int, tokens: list[int], found: int) -> int:
    """A sequence that has written and published what its lookup did not find."""
    prompt = (c_uint32 * len(tokens))(*tokens)
    sequence = get("da_kv_cache_lookup", cache, None, prompt, len(tokens))
    assert get("da_sequence_len", sequence) == found
    call("da_sequence_grow", sequence, len(tokens) - found)
    slots = tables(cache, [sequence], [len(tokens) - found]).slots.to(device)
    stride = get("da_kv_cache_block_stride", cache) // 2
    for plane, new in zip(second_layer(cache), contents(tokens[found:]), strict=True):
        store[(NEW_TOKENS,)](plane, new.to(device), slots, stride, BLOCK_TOKENS, TOKEN)
    call("da_sequence_publish", sequence, prompt, len(tokens))
    return sequence


def plain_attention(query: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    keys, values = contents(tokens).float().view(2, -1, KV_HEADS, WIDTH).transpose(1, 2)
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(query.float()[:, None], keys, values, enable_gqa=True)[:, 0]


def check(cache: int, batch: dict[int, list[int]], starts: list[int]) -> float:
    """Attends through both forms of table. `batch` has the tokens that each sequence must see."""
    made = tables(cache, list(batch), [0] * len(batch))
    queries = torch.randn(ROWS, HEADS, WIDTH).half()
    expected = torch.zeros(ROWS, HEADS, WIDTH)
    for row, tokens in enumerate(batch.values()):
        expected[row] = plain_attention(queries[row], tokens)

    padded = made.padded, torch.arange(ROWS + 1, dtype=torch.int32) * COLUMNS, made.lengths
    whole_blocks = (made.indptr.diff() - 1).clamp(min=0)
    compressed = made.indices, made.indptr, whole_blocks * BLOCK_TOKENS + made.last_page_len
    first = torch.tensor(starts + [0] * (ROWS - len(starts)), dtype=torch.int32)
    stride, worst = get("da_kv_cache_block_stride", cache) // 2, 0.0
    for blocks, row_starts, lengths in (padded, compressed):
        output = torch.empty(ROWS, HEADS, WIDTH, device=device)
        memory = [output, queries.to(device), *second_layer(cache)]
        rows = [it.to(device) for it in (blocks, row_starts, first, lengths)]
        attend[(ROWS, HEADS)](*memory, stride, *rows, HEADS // KV_HEADS, WIDTH, BLOCK_TOKENS, TOKEN)
        torch.testing.assert_close(output.cpu(), expected, atol=1e-4, rtol=1e-4)
        worst = max(worst, (output.cpu() - expected).abs().max().item())
    return worst


def full_layers() -> float:
    """One sequence comes back from a lower tier, one shares its prefix, and one has forgotten."""
    cache = open_cache(device, BLOCKS, lower=open_cache("cpu" if device == "cpu" else "pinned:0"))
    first, second, third = [*range(100)], [*range(50), *range(200, 227)], [*range(300, 390)]
    call("da_sequence_destroy", prefill(cache, first, found=0))
    # Evicts that prefix, and leaves NaN in every block but the null one.
    flood = get("da_kv_cache_lookup", cache, None, None, 0)
    call("da_sequence_grow", flood, (BLOCKS - 1) * BLOCK_TOKENS)
    stride = get("da_kv_cache_block_stride", cache) // 2
    slots = torch.arange(BLOCK_TOKENS, BLOCKS * BLOCK_TOKENS).to(device)
    junk = torch.full((len(slots), TOKEN), torch.nan).half().to(device)
    for plane in second_layer(cache):
        store[(len(slots),)](plane, junk, slots, stride, BLOCK_TOKENS, TOKEN)
    call("da_sequence_destroy", flood)

    sequences = [prefill(cache, *it) for it in ((first, 96), (second, 48), (third, 0))]
    call("da_sequence_forget_before", sequences[2], 40)
    return check(
        cache, dict(zip(sequences, (first, second, third[40:]), strict=True)), [0, 0, 40 - 32]
    )


def windowed_layers() -> float:
    """The table has the first block and then the window, which a lookup has found."""
    cache, tokens = open_cache(device, BLOCKS, window=48), [*range(230)]
    call("da_sequence_destroy", prefill(cache, tokens[:200], found=0))
    return check(cache, {prefill(cache, tokens, found=192): tokens[:16] + tokens[144:]}, [0])


torch.manual_seed(0)
error = max(full_layers(), windowed_layers())
print(f"paged attention on {device} equals plain attention to within {error:.1e}")
