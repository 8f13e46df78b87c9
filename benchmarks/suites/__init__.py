"""One suite a file, found by its name or the start of it.

A suite has a docstring, which heads its table; `PACKAGES`, whose versions are reported; and
`run(rounds)`, which yields a `Comparison` for each line of the table.
"""
