"""What the SQL dumps hold beside the common scene, for both their maker and their tests."""

from pathlib import Path

DUMPS = {name: Path(__file__).with_name(f"{name}_dump.sql") for name in ("sqlite", "postgres")}

ODD = "caf\udce9 é"
"""Text that is not UTF-8. It names a topic and its group, and is in each message's fields.

Of that topic's messages, 0 was handed back and 1 waits behind it. 2 is delayed. 3 and the delayed
4 are in the outbox. A group of the same name has marked 0 as handled.
"""
