"""How `reply` cuts a formatted text. The fake's own reading of markup checks each part."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import Message
from headrace.pubsub.telegram import reply
from headrace.pubsub.telegram.testing._markup import shown

UPDATE = Message.of({"update_id": 1, "message": {"chat": {"id": -5}}})


def parts_of(text, mode):
    return [part.json()["text"] for part in reply(UPDATE, text, parse_mode=mode)]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("mode", "link"),
    [("HTML", '<a href="{url}">item {n}</a>'), ("MarkdownV2", "[item {n}]({url})")],
)
async def test_300_links_are_cut_to_fit_the_limit_on_bytes(mode, link, telegram, publisher):
    links = [link.format(n=n, url=f"https://example.com/{'я' * 55}/{n}") for n in range(300)]
    async with publisher() as api:
        await api.publish("sendMessage", *reply(UPDATE, "\n".join(links), parse_mode=mode))
    assert len(telegram.texts(-5)) == 2
    assert "".join(telegram.texts(-5)).split("\n") == links


@pytest.mark.parametrize(("opening", "closing"), [(">", ""), (">", "||"), ("**>", "||")])
@pytest.mark.parametrize("line", ["word " * 2000, "\n>".join(["a *bold* ||secret||"] * 700)])
def test_a_quotation_goes_on_in_each_part(opening, line, closing):
    text = f"Look:\n{opening}{line}end{closing}\nafter"
    first, middle, last = parts = parts_of(text, "MarkdownV2")
    assert first.startswith(f"Look:\n{opening}")
    assert all(each.startswith(">") for each in [*middle.split("\n"), last])
    assert first.endswith(closing)
    assert middle.endswith(closing)
    assert last.endswith(f"end{closing}\nafter")
    assert "".join(shown(part, "MarkdownV2") for part in parts) == shown(text, "MarkdownV2")


SPANS = ["word ", "😀", r"\.", "*b* ", "||s|| ", "`c` ", f"[l](https://a.b/{'x' * 90}) "]
LINES = st.lists(
    st.tuples(st.sampled_from(SPANS), st.integers(1, 600)), min_size=1, max_size=3
).map(lambda runs: "".join(span * times for span, times in runs) + "x")
BLOCKS = st.tuples(st.sampled_from(["{0}", ">{0}\n>{0}\n", "**>{0}\n>{0}||"]), LINES)


@settings(max_examples=15, deadline=None)
@given(st.lists(BLOCKS, min_size=1, max_size=3))
def test_each_part_of_valid_markup_is_valid_and_fits_both_limits(blocks):
    text = "\n".join(form.format(line) for form, line in blocks)
    parts = parts_of(text, "MarkdownV2")
    visible = [shown(part, "MarkdownV2") for part in parts]
    assert all(len(part.encode()) <= 32_768 for part in parts)
    assert all(len(part.encode("utf-16-le")) <= 2 * 4096 for part in visible)
    assert "".join(visible).strip() == shown(text, "MarkdownV2").strip()
