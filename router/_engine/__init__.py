"""From fetch to commit. Start reading at `flow`."""
