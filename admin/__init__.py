"""What operators do, as a Python API. The command and the web page are both built on it."""

from headrace.admin._admin import Admin
from headrace.admin._entries import Choice, Entry
from headrace.admin._meter import GroupStats

__all__ = ["Admin", "Choice", "Entry", "GroupStats"]
