"""Cleans up after a trace: finds the proxies that it leaked into the user's objects, and puts real values there.

A *proxy* takes the place of an array or a number during a trace. A trace runs on a copy of the program, but some
objects, such as loggers, are shared with the original and can keep a proxy. `run.py` calls `release` after every
attempt, and refuses a function that leaks a value computed from its arguments.
"""

from __future__ import annotations

import contextlib
import gc
import logging
from collections import deque
from collections.abc import Iterable
from types import CellType, FrameType, MemberDescriptorType
from typing import Any

import numpy as np

from motune.errors import MotuneError
from motune.frontends.numpy.proxies import Proxy
from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.tensor import Form
from motune.frontends.numpy.tracer import Tracer
from motune.ir.graph import Location

#: How many tuples deep a proxy is followed.
_MAX_DEPTH = 4


def release(tracer: Tracer) -> list[Location | None]:
    """Replaces each proxy that outlives the trace by its value on the traced call, as plain Python would have left it.

    Returns the source lines that computed the leaked values that depend on an argument. A value that is held only by
    log records does not count.
    """
    # `tracer.alive` weakly lists every proxy. Those in reference cycles of the trace's copy of the program are garbage,
    # not leaks. That copy is mostly young objects, so try the cheaper, younger generation first.
    for generation in (1, 2):
        if tracer.alive:
            gc.collect(generation)
    if not tracer.alive:
        return []
    proxies = [*tracer.alive.values()]
    # The op behind each proxy that depends on an argument. A static proxy depends on none.
    places = {id(proxy): proxy._tensor.buffer.value for proxy in proxies if not proxy._tensor.is_static}
    logged = _swap(proxies, [_value(tracer, proxy) for proxy in proxies], _MAX_DEPTH)
    return [op.location if op else None for key, op in places.items() if key not in logged]


def _value(tracer: Tracer, proxy: Proxy) -> Any:
    """Returns the array or number that a proxy stands for on the traced call, or None if that cannot be computed."""
    tensor = proxy._tensor
    # A value from inside a loop or a branch cannot be evaluated from the ops outside it.
    with contextlib.suppress(Untraceable, MotuneError, KeyError):
        array = np.array(tensor.concrete() if tensor.is_static else tracer.recorder.on_sample(tensor.read().op)[0])
        return array if tensor.form is Form.ARRAY else array[()] if tensor.form is Form.SCALAR else array.item()
    return None


def _swap(olds: list[Any], news: list[Any], depth: int) -> set[int]:
    """Redirects every reference from each object in `olds` to its counterpart in `news`.

    Returns the ids of the old objects that were held only by log records. A tuple cannot be changed, so it is rebuilt
    and replaced in turn, up to `depth` levels.
    """
    table = dict(zip(map(id, olds), news, strict=True))
    logged, kept, tuples, everything = set[int](), set[int](), list[Any](), tuple(olds)
    for holder in gc.get_referrers(*everything):
        if holder is olds or holder is everything or isinstance(holder, FrameType):
            continue
        if isinstance(holder, tuple) and depth:
            tuples.append(holder)
        else:
            # The holder may be a log record, or a log record's `__dict__`.
            is_record = isinstance(holder, logging.LogRecord) or (type(holder) is dict and "levelno" in holder)
            (logged if is_record else kept).update(_held(holder, table))
            _replace_in(holder, table)
    if tuples:
        # Drop this frame's reference to the last holder before the heap is searched again.
        holder = None
        rebuilt = [tuple.__new__(type(old), [table.get(id(x), x) for x in old]) for old in tuples]
        in_records = _swap(tuples, rebuilt, depth - 1)
        for old in tuples:
            (logged if id(old) in in_records else kept).update(_held(old, table))
    return logged - kept


def _held(holder: Any, table: dict[int, Any]) -> Iterable[int]:
    """Returns the ids in `table` of the objects that `holder` refers to directly."""
    return table.keys() & map(id, gc.get_referents(holder))


def _replace_in(holder: Any, table: dict[int, Any]) -> None:
    """Replaces the objects whose ids are in `table`, in a closure cell, a container, or an object's attributes."""
    if isinstance(holder, CellType):
        holder.cell_contents = table[id(holder.cell_contents)]
    elif isinstance(holder, dict | list | deque):
        for key, item in [*(holder.items() if isinstance(holder, dict) else enumerate(holder))]:
            if id(item) in table:
                holder[key] = table[id(item)]
    else:
        members = (member for kind in type(holder).__mro__ for member in vars(kind).values())
        for slot in (member for member in members if isinstance(member, MemberDescriptorType)):
            with contextlib.suppress(AttributeError, KeyError):
                slot.__set__(holder, table[id(slot.__get__(holder))])
        with contextlib.suppress(AttributeError):
            if type(attributes := object.__getattribute__(holder, "__dict__")) is dict:
                _replace_in(attributes, table)
