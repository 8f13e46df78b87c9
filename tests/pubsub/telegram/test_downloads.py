import logging
from traceback import format_exception

import pytest

from headrace import PublishError
from headrace.pubsub.telegram.testing._chats import Chats

pytestmark = pytest.mark.anyio

EVERY_BYTE = bytes(range(256)) * 100


def shows_token(telegram, *things):
    texts = [format_exception(each) if isinstance(each, Exception) else each for each in things]
    return telegram.token.partition(":")[2] in repr(texts)


@pytest.mark.parametrize("data", [EVERY_BYTE, b'{"ok":false,"error_code":400}', b""], ids=len)
async def test_a_handler_downloads_what_a_user_sent_through_a_brief_outage(
    data, telegram, bot, publisher
):
    router, api, got = bot(), publisher(), []

    @router.handler("save", topic="message", publisher=api)
    async def save(update: dict) -> None:
        got.append(await api.download(update["message"]["voice"]["file_id"]))
        await router.close()

    telegram.fail("download", 502)
    telegram.upload(1, data, kind="voice")
    await router.run()
    assert got == [data]


@pytest.mark.parametrize("trouble", ["gone", "hangs", "too big", "unknown"])
async def test_a_failed_download_says_whether_to_retry_and_never_shows_the_token(
    trouble, telegram, publisher, logs, caplog
):
    caplog.set_level(logging.DEBUG)
    telegram.upload(1, b"1" * (21 << 20 if trouble == "too big" else 1))
    for _ in range(3):
        if trouble == "hangs":
            telegram.hang("download")
        else:
            telegram.fail("download", 404, f"no /file/bot{telegram.token}/")
    async with publisher(timeout=0.5 if trouble == "hangs" else 60) as api:
        with pytest.raises(PublishError) as failed:
            await api.download("unknown" if trouble == "unknown" else "file-1")
    assert failed.value.permanent is (trouble in ("too big", "unknown"))
    assert not shows_token(telegram, failed.value, logs, caplog.text)


async def test_a_local_servers_file_is_read_from_the_bots_folder_and_no_other(
    telegram, publisher, tmp_path, monkeypatch
):
    monkeypatch.setattr(Chats, "describe_file", lambda _, name: {"file_path": f"{tmp_path}/{name}"})
    (folder := tmp_path / telegram.token).mkdir()
    (folder / "a.ogg").write_bytes(EVERY_BYTE)
    (tmp_path / "other").write_bytes(b"not the bot's")
    async with publisher() as api:
        assert await api.download(f"{telegram.token}/a.ogg") == EVERY_BYTE
        for name in (f"{telegram.token}/../other", f"{telegram.token}/missing"):
            with pytest.raises(PublishError, match="mount that server's folder") as failed:
                await api.download(name)
            assert not shows_token(telegram, failed.value)
