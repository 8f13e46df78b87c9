"""The `headrace` command."""

import sys

from headrace import MissingExtraError
from headrace.lowlevel import needs_extra

__all__ = ["main"]


def main() -> None:
    """Run the command that `sys.argv` gives, and exit with its status."""
    try:
        with needs_extra("cli"):
            from headrace.cli._commands import dispatch
    except MissingExtraError as error:
        sys.exit(f"headrace: {error}")
    sys.exit(dispatch())
