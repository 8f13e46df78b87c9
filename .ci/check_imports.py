"""Fails if a package, an example or the third-party backend imports what another keeps private.

A name is private if any part of its path begins with an underscore, or if its module's `__all__`
leaves it out. import-linter sees modules but no names, and ruff's PLC2701 takes our top-level
folders for strangers to `headrace`, so neither can tell.
"""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CORE = "router"
LAYERS = ["pubsub", "middlewares", "plugins", "jobs", "admin", "cli", "integrations"]
OUTSIDERS = ["examples", "tests/third_party"]


def locate(name: str) -> tuple[str, Path]:
    """The top-level folder that owns a dotted name in `headrace`, and its path without a suffix."""
    parts = name.split(".")[1:]
    if not parts or parts[0] not in LAYERS:
        parts.insert(0, CORE)
    return parts[0], ROOT.joinpath(*parts)


def source_of(module: str) -> Path | None:
    _, path = locate(module)
    return next(filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")]), None)


@cache
def exports_of(module: str) -> list[str]:
    source = source_of(module)
    for node in ast.parse(source.read_bytes()).body if source else []:
        match node:
            case ast.Assign([ast.Name("__all__")]) | ast.AnnAssign(ast.Name("__all__")):
                return ast.literal_eval(node.value)
    return []


def is_public(name: str) -> bool:
    module, _, last = name.rpartition(".")
    if any(part.startswith("_") and not part.endswith("__") for part in name.split(".")):
        return False
    return last == "*" or last.endswith("__") or bool(source_of(name)) or last in exports_of(module)


def imports_in(file: Path) -> Iterator[tuple[int, str]]:
    """The line and the full dotted name of everything that the file imports."""
    folder, *inner = file.parent.relative_to(ROOT).parts
    top = ["headrace"] if folder == CORE else ["headrace", folder] if folder in LAYERS else [folder]
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from ((alias.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), ".".join(top + inner))
            yield from ((alias.lineno, f"{module}.{alias.name}") for alias in node.names)


def violations() -> Iterator[str]:
    for folder in [CORE, *LAYERS, *OUTSIDERS]:
        for file in sorted((ROOT / folder).rglob("*.py")):
            for line, name in imports_in(file):
                owner, _ = locate(name)
                if name.startswith("headrace.") and owner != folder and not is_public(name):
                    yield f"{file.relative_to(ROOT)}:{line}: {name} is private to {owner}/"


if __name__ == "__main__":
    if found := list(violations()):
        sys.exit("\n".join([*found, "Use a public name, or export one in `__all__`."]))
