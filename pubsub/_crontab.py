"""The ticks of a cron expression. No I/O.

cronsim gives the minutes, since its rule for changes of the clocks covers five fields only. The
seconds are added here. All times are in UTC, since times of one zone compare by the wall clock.
"""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import islice, takewhile

from headrace import ArgumentError
from headrace.lowlevel import needs_extra

with needs_extra("cron"):
    from cronsim import CronSim, CronSimError

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_WEEKDAYS = {name: n for n, name in enumerate(["sun", "mon", "tue", "wed", "thu", "fri", "sat"])}
_SECOND, _MINUTE = timedelta(seconds=1), timedelta(minutes=1)
_MOST_COUNTED = 45_000  # minutes, which is a month of them


class Crontab:
    """An expression in a zone. Raises `ArgumentError` unless it will tick."""

    def __init__(self, expression: str, zone: tzinfo) -> None:
        self.zone = zone
        text = expression.strip().lower()
        fields = _NICKNAMES.get(text, text).split() or [""]
        seconds = fields.pop(0) if len(fields) == 6 else "0"
        fields[-1] = ",".join(map(_unwrapped, fields[-1].split(",")))
        self._minutes = " ".join(fields)
        try:
            if len(fields) != 5:
                raise CronSimError("wrong number of fields")
            self._seconds = _seconds_of(seconds)
            self.after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise ArgumentError(
                f"{expression!r} is no schedule ({str(error) or 'it never ticks'}): write minute, "
                "hour, day, month and weekday, as in '0 2 * * *', and optionally seconds "
                "before them"
            ) from None

    def after(self, time: datetime) -> datetime:
        """The first tick that is later than `time`."""
        ticks = (minute + second for minute in self._minutes_from(time) for second in self._seconds)
        return next(tick for tick in ticks if tick > time)

    def latest(self, first: datetime, now: datetime) -> datetime:
        """The last tick up to `now`, or the tick `first` if none is later."""
        # By halves, since an outage can miss millions. The latest tick is after `low`, if any is.
        low, high = first, now
        while high - low > _SECOND:
            middle = low + (high - low) / 2
            low, high = (middle, high) if self.after(middle) <= now else (low, middle)
        return tick if (tick := self.after(low)) <= now else first

    def count(self, first: datetime, last: datetime) -> tuple[int, bool]:
        """How many ticks there are from `first` to `last`, and whether that is all of them."""
        minutes = takewhile(lambda minute: minute <= last, self._minutes_from(first))
        found = list(dict.fromkeys(islice(minutes, _MOST_COUNTED)))
        edges = {*found[:1], *found[-1:]}
        outside = sum(not first <= edge + each <= last for edge in edges for each in self._seconds)
        return len(found) * len(self._seconds) - outside, next(minutes, None) is None

    def _minutes_from(self, time: datetime) -> Iterator[datetime]:
        """The minutes that have ticks, beginning with any that holds `time`."""
        start = time - _MINUTE
        minutes = (
            each.astimezone(UTC) for each in CronSim(self._minutes, start.astimezone(self.zone))
        )
        # In the hour that a change of the clocks repeats, cronsim can go back in time.
        return (minute for minute in minutes if minute > start)


def _seconds_of(field: str) -> list[timedelta]:
    """Seconds are written as minutes are, so they are read as the minutes of an hour."""
    try:
        times = CronSim(f"{field} * * * *", datetime(2000, 1, 1, tzinfo=UTC))
    except CronSimError:
        raise CronSimError("Bad second") from None
    return sorted({time.minute * _SECOND for time in islice(times, 60)})


def _unwrapped(weekdays: str) -> str:
    """A range that passes the end of the week, as `sat-sun` does, as a list."""
    day = f"([0-7]|{'|'.join(_WEEKDAYS)})"
    if (found := re.fullmatch(rf"{day}-{day}(?:/([1-9]\d?))?", weekdays)) is None:
        return weekdays
    first, last = (int(_WEEKDAYS.get(each, each)) for each in found.group(1, 2))
    days = range(first, last + (8 if last < first else 1), int(found[3] or 1))
    return ",".join(str(each % 7) for each in days)
