"""Reading another thread's stack, for the line that a user can do something about."""

import linecache
import sys
import traceback
from types import FrameType

Frames = list[tuple[FrameType, int]]

_EVENT_LOOPS = ("asyncio.events", "asyncio.base_events", "asyncio.runners", "trio._core._run")
_IDLING = ("selectors", "trio._core._io_")
_FRAMEWORK_MODULES = sys.stdlib_module_names | {"headrace", "anyio", "trio"}
_DEEPEST = 20


def running_frames(innermost: FrameType | None) -> Frames:
    """The frames of what an event loop is running, innermost first, each with its line number."""
    frames: Frames = []
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        if (module := _module_of(frame)) in _EVENT_LOOPS:
            break
        if frames or not module.startswith(_IDLING):
            frames.append((frame, line))
    return frames


def describe_stack(frames: Frames) -> dict[str, str]:
    """As log fields: the innermost line of the program's own, or else of a library's."""
    outside = [f for f in frames if _module_of(f[0]).partition(".")[0] not in _FRAMEWORK_MODULES]
    own = [f for f in outside if "-packages" not in f[0].f_code.co_filename]
    frame, line = (own or outside or frames)[0]
    code = frame.f_code
    # The frames above the outermost of these are all the framework's, and of no use to a user.
    shown = frames[: frames.index(outside[-1]) + 1] if outside else frames
    summary = traceback.StackSummary.extract(iter(shown), limit=_DEEPEST)
    summary.reverse()
    return {
        "at": f"{code.co_filename}:{line}",
        "function": code.co_qualname,
        "code": linecache.getline(code.co_filename, line).strip(),
        "stack": "".join(summary.format()).rstrip(),
    }


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
