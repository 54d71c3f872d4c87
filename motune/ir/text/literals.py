"""Formats and parses the literals of the IR's text form: strings, array elements and base64 array data.

Each formatter sits beside its parser, and every value reads back with the same bits.
"""

from __future__ import annotations

import base64
import json
import re
from decimal import Decimal

import numpy as np

from motune.errors import IRError
from motune.ir.arrays import as_pairs, bits_of
from motune.ir.types import DTYPE_NAMES, Array, DType, TensorType, real_dtype

#: A string of these characters needs no quotes. Numbers and keywords are words too.
WORD = r"[A-Za-z0-9_.+-]+"
INTEGER = r"[+-]?[0-9]{1,20}"

#: A decimal float such as `1.5`, `.5e-3`, `-inf` or `nan`.
_FLOAT = r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,4})?|inf|nan)"
#: The real or the imaginary part of a complex element: a float's bits in hexadecimal, or a decimal float.
_PART = f"0x[0-9a-fA-F]+|{_FLOAT}"


def quote(text: str) -> str:
    """Returns the text as a JSON string, with every invisible character escaped."""
    return json.dumps(text, ensure_ascii=not text.isprintable())


def format_string(text: str) -> str:
    return text if re.fullmatch(WORD, text) else quote(text)


def parse_string(token: str) -> str:
    try:
        return str(json.loads(token)) if token.startswith('"') else token
    except json.JSONDecodeError:
        raise IRError("this string has a bad escape or a control character; write it as in JSON") from None


def format_element(element: np.generic) -> str:
    """Returns the shortest decimal that reads back to the same bits, or for an unusual NaN its bits in hexadecimal."""
    if element.dtype.kind == "c":
        real, imaginary = map(format_element, as_pairs(np.asarray(element)))
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    text = repr(element.item()).lower() if element.dtype != np.float32 else _shortest_float32(float(element.item()))
    if parse_element(text, element.dtype).tobytes() == element.tobytes():
        return text
    return hex(bits_of(np.asarray(element)).item())


def _shortest_float32(single: float) -> str:
    # str() of a NumPy scalar would follow the user's print options.
    return repr(float(np.format_float_scientific(np.float32(single))))


def parse_element(word: str, dtype: DType) -> Array:
    """Parses one element into an array of rank 0. Raises `IRError` if `dtype` cannot hold it."""
    if dtype.kind == "b" and word in ("true", "false"):
        return np.array(word == "true")
    # A complex element has both parts, as in `1.5-2j` or `0.0+0x7fc00001j`.
    if dtype.kind == "c" and (parts := re.fullmatch(f"(?P<x>{_PART})(?=[+-])[+]?(?P<y>{_PART})j", word)):
        return np.array([parse_element(parts[name], real_dtype(dtype)) for name in "xy"]).view(dtype).reshape(())
    if dtype.kind in "iu" and re.fullmatch(INTEGER, word):
        if np.iinfo(dtype).min <= int(word) <= np.iinfo(dtype).max:
            return np.array(int(word), dtype)
    elif dtype.kind == "f" and re.fullmatch(f"0x[0-9a-fA-F]{{1,{2 * dtype.itemsize}}}", word):
        # Hexadecimal gives the float's bits, as in `0x7fc00001`.
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)
    elif dtype.kind == "f" and re.fullmatch(_FLOAT, word):
        with np.errstate(all="ignore"):
            value = np.array(float(word), dtype)
        # Reject a finite number that overflows the dtype, such as `1e99` for f32.
        if np.isfinite(value) == Decimal(word).is_finite():
            return value
    raise IRError(f"{word[:40]!r} is not a value that {DTYPE_NAMES[dtype]} can hold")


def format_bytes(array: Array) -> str:
    """Returns the elements in base64, little-endian and in C order."""
    return base64.b64encode(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()).decode()


def parse_bytes(text: str, type: TensorType) -> Array:
    try:
        data = base64.b64decode(text, validate=True)
    except ValueError:
        raise IRError("the constant's data is not base64; the text is damaged") from None
    if len(data) != type.nbytes:
        raise IRError(f"{type} takes {type.nbytes} bytes, and the constant's data has {len(data)}")
    # Bools are read as bytes and converted, so that any non-zero byte becomes a valid True.
    stored = np.uint8 if type.dtype.kind == "b" else type.dtype.newbyteorder("<")
    return np.frombuffer(data, stored).astype(type.dtype).reshape(type.shape)
