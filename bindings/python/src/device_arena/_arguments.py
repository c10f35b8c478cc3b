"""Sizes, times and text as Python programs write them. Each error names its argument."""

import datetime
import math
import operator
import re
from ctypes import c_size_t

from ._library import library

Size = int | float | str
Time = float | str | datetime.timedelta

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def c_string(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} is {text!r}, which is not text")
    if "\0" in text:
        raise ValueError(f"{name} is {text!r}, which has a null character")
    return text.encode()


def count(number: int, name: str, least: int = 0) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name} is {number!r}, which is not an integer")
    if not least <= operator.index(number) < 2**64:
        raise ValueError(f"{name} is {number}, which is not between {least} and 2**64")
    return operator.index(number)


def size(given: Size, name: str, whole: int | None = None) -> int:
    """`whole` is what "100%" stands for, where a share is allowed."""
    if isinstance(given, str):
        return _parse_size(given, name, whole)
    if isinstance(given, float) and given.is_integer():
        given = int(given)
    if isinstance(given, bool | float) or not hasattr(given, "__index__"):
        raise TypeError(
            f"{name} is the {type(given).__name__} {given!r}: "
            f"give a whole number of bytes, or text such as '4GiB'"
        )
    if not 0 <= operator.index(given) < 2**64:
        raise ValueError(f"{name} is {given}, which is not a number of bytes")
    return operator.index(given)


def _parse_size(text: str, name: str, whole: int | None) -> int:
    if whole is not None and (share := re.fullmatch(r"\s*(\d*\.?\d+)\s*%\s*", text)):
        if float(share[1]) > 100:
            raise ValueError(f"{name} is {text!r}, which is more than 100%")
        return int(whole * float(share[1]) / 100)
    parsed, encoded = c_size_t(), c_string(text, name)
    try:
        library.da_parse_size(encoded, parsed)
    except ValueError as cause:
        raise ValueError(f"{name}: {cause}") from None
    return parsed.value


def bound(given: Size | None, name: str, whole: int | None = None) -> int:
    """To the library, 0 stands for None."""
    if given is None:
        return 0
    if (most := size(given, name, whole)) == 0:
        raise ValueError(f"{name} cannot be 0; pass None to have none")
    return most


def milliseconds(given: Time, name: str) -> int:
    """Infinity is the library's "for ever"."""
    if isinstance(given, datetime.timedelta):
        seconds = given.total_seconds()
    elif isinstance(given, str):
        parts = re.fullmatch(r"\s*(\d*\.?\d+)\s*(ms|s|min|m|h)\s*", given)
        if not parts:
            raise ValueError(f"{name} is {given!r}, which is not a time such as '10s' or '250ms'")
        seconds = float(parts[1]) * _SECONDS[parts[2]]
    elif isinstance(given, bool) or not hasattr(given, "__float__"):
        raise TypeError(f"{name} is {given!r}: give seconds, a timedelta or text such as '10s'")
    else:
        seconds = float(given)
    if not seconds >= 0:
        raise ValueError(f"{name} is {given}, which is not a positive number of seconds")
    return math.ceil(seconds * 1000) if seconds < 2**53 else 2**64 - 1
