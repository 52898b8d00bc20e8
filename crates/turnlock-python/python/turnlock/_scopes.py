"""Finds out whose a lock is: a thread's, a greenlet's, a task's or a generator's.

A generator counts by itself, since the thread that began it does other work while it is suspended, and another thread
may resume it.
"""

from __future__ import annotations

import sys
import threading
from opcode import opmap
from types import FrameType
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from . import _native

if TYPE_CHECKING:
    from ._holds import Hold

GENERATOR = 0x20 | 0x200  # CO_GENERATOR and CO_ASYNC_GENERATOR, without the time that it takes to import `inspect`.
COROUTINE = 0x80
_ASYNC = COROUTINE | 0x200

_WITH = {opmap[name] for name in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL") if name in opmap}
# From Python 3.14 on, a plain call follows the instruction that tells a `with`.
_WITH_OFFSET = 2 if "LOAD_SPECIAL" in opmap else 0
_ENTERING = {"__enter__", "__aenter__", "enter_context", "enter_async_context"}


class Scope:
    """The locks that belong to one of them."""

    __slots__ = ("__weakref__", "frame", "holds", "owner")

    def __init__(self, frame: FrameType | None = None) -> None:
        self.frame = frame
        """A generator's, or the outermost coroutine's of a task that is not asyncio's."""
        self.holds: dict[str, list[Hold]] = {}
        self.owner: _native.Owner | None = None
        """For its reentrant locks."""


_threads = threading.local()
# Both are by the id of a frame. As a key, the frame would keep its guard alive, and so its own entry.
generators: WeakValueDictionary[int, Scope] = WeakValueDictionary()
_coroutines: WeakValueDictionary[int, Scope] = WeakValueDictionary()


def of_thread() -> Scope:
    """Or of the greenlet."""
    if "greenlet" in sys.modules and (greenlet := sys.modules["greenlet"].getcurrent()).parent is not None:
        return _attached_to(greenlet)
    return getattr(_threads, "_turnlock_scope", None) or _attached_to(_threads)


def of_task() -> Scope | None:
    if "asyncio" in sys.modules and (loop := sys.modules["asyncio"]._get_running_loop()) is not None:
        task = sys.modules["asyncio"].current_task(loop)
        return None if task is None or _is_beside_task() else _attached_to(task)
    # In these event loops a task is known by its outermost coroutine. Finding that takes too long to do for everybody.
    if "trio" in sys.modules or "twisted" in sys.modules:
        outermost = stack_of_task(sys._getframe())[-1]
        if outermost.f_code.co_flags & _ASYNC:
            return _coroutines.setdefault(id(outermost), Scope(outermost))
    return None


def of_task_or_thread() -> Scope:
    return of_task() or of_thread()


def _is_beside_task() -> bool:
    """While a task waits in gevent, asyncio calls it the current task in every greenlet of its thread."""
    gevent = sys.modules.get("gevent")
    if gevent is None or not isinstance(gevent.getcurrent(), gevent.Greenlet):
        return False
    return not any(frame.f_code.co_flags & _ASYNC for frame in stack(sys._getframe()))


def of_generator(frame: FrameType) -> Scope:
    return generators.setdefault(id(frame), Scope(frame))


def _attached_to(runner: Any) -> Scope:
    scope: Scope | None = getattr(runner, "_turnlock_scope", None)
    if scope is None:
        scope = runner._turnlock_scope = Scope()
    return scope


def caller() -> FrameType:
    """The frame that has called, or awaits, the function that calls this. If that was C code, the function's own."""
    try:
        return sys._getframe(2)
    except ValueError:
        return sys._getframe(1)


def stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def stack_of_task(frame: FrameType) -> list[FrameType]:
    """The stack up to the outermost of the coroutines that await each other. With no coroutine, all of it."""
    frames, end = stack(frame), None
    for index, it in enumerate(frames, 1):
        if it.f_code.co_flags & _ASYNC:
            end = index
        elif end is not None and not it.f_code.co_flags & GENERATOR:
            break
    return frames[:end]


def generators_around(frame: FrameType) -> list[FrameType]:
    """Those of its task that are running `frame`, or are it, from the inside out."""
    return [it for it in stack_of_task(frame) if it.f_code.co_flags & GENERATOR]


def around_loop(frames: list[FrameType]) -> list[FrameType]:
    """In a task's stack, the frames that run the event loop. All its other tasks have those too."""
    last = max((index for index, frame in enumerate(frames) if frame.f_code.co_flags & _ASYNC), default=len(frames))
    return frames[last + 1 :]


def is_at_with(frame: FrameType) -> bool:
    """Whether the frame is entering a `with` statement."""
    code, index = frame.f_code.co_code, frame.f_lasti - _WITH_OFFSET
    while code[index] not in _WITH:
        if code[index] != opmap["EXTENDED_ARG"]:
            return False
        index += 2
    return True


def beyond_wrappers(frame: FrameType) -> FrameType:
    """From the caller of `__enter__` to the frame with the work, through other context managers and exit stacks."""
    while (back := frame.f_back) is not None and (
        frame.f_code.co_name in _ENTERING or (frame.f_code.co_flags & GENERATOR and back.f_code.co_name in _ENTERING)
    ):
        frame = back
    return frame


def frame_of_block(caller: FrameType) -> FrameType | None:
    """The frame that runs a blocking `with` block, if any does."""
    frame = beyond_wrappers(caller)
    if is_at_with(frame) or not _ENTERING.isdisjoint(frame.f_code.co_names):
        return frame
    # A pool's worker was told to call `__enter__`, as FastAPI's are. It goes on with other work.
    frames = stack(caller)
    return next((it for it in frames[: frames.index(frame)] if it.f_code.co_flags & GENERATOR), None)


def frame_of_acquire(caller: FrameType, generators: list[FrameType]) -> FrameType:
    """The frame that a blocking `acquire` is for: its block's, or a context manager's that a pool's worker enters."""
    if generators:
        generator = generators[0]
        outer = beyond_wrappers(generator)
        if outer is not generator and not outer.f_code.co_flags & _ASYNC and frame_of_block(generator) is not outer:
            return generator
    return beyond_wrappers(caller)
