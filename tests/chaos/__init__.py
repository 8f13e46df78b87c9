"""A two-stage pipeline under faults, and a checker of what came of it. See docs/chaos.md."""
