"""Controls the stand-in driver. `../stand_in/stand_in.h` lists its options and counts."""

import ctypes

_driver = ctypes.CDLL("libcuda.so")
_driver.stand_in_count.restype = ctypes.c_size_t
_driver.stand_in_report.restype = ctypes.c_char_p


def set_option(option: str, value: int) -> None:
    _driver.stand_in_set(option.encode(), ctypes.c_size_t(value))


def count(what: str) -> int:
    return int(_driver.stand_in_count(what.encode()))


def reset_peak() -> None:
    _driver.stand_in_reset_peak()


def misuse() -> str:
    """The breaches of the driver's rules since it was last asked."""
    return str(_driver.stand_in_report(b"misuse").decode())


def races() -> str:
    """The accesses to the same memory that nothing ordered, since it was last asked."""
    return str(_driver.stand_in_report(b"races").decode())
