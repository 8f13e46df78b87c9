import pytest

from examples import dynamic_handlers


@pytest.mark.anyio
async def test_a_stopped_handler_disturbs_no_other_and_misses_nothing(logs, capsys):
    await dynamic_handlers.main()

    lines = capsys.readouterr().out.splitlines()
    assert sorted(lines[:2]) == ["acme got login", "globex got login"]
    assert lines[2:] == ["acme is suspended", "globex got upload", "acme got logout"]
