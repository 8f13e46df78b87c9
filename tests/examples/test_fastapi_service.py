import httpx
import pytest

from examples.fastapi_service import create_app
from headrace.pubsub.memory import MemoryPubSub

pytestmark = pytest.mark.anyio

ADA = {"name": "Ada", "email": "ada@example.com"}


@pytest.fixture
def bus():
    return MemoryPubSub()


@pytest.fixture
async def client(bus):
    app = create_app(bus)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with app.router.lifespan_context(app), client:  # httpx does not run the lifespan.
        yield client


async def test_a_signup_is_followed_by_a_welcome(client, bus):
    assert (await client.post("/signups", json=ADA)).status_code == 202

    await bus.join()  # It returns once all is handled, and raises if a handler keeps failing.

    [email] = bus.messages("emails")
    assert email.json() == {"to": "ada@example.com", "subject": "Welcome, Ada!"}
    assert (await client.get("/welcomed")).json() == ["Ada"]


async def test_a_signup_that_cannot_be_stored_is_refused(client, bus):
    await bus.aclose()
    assert (await client.post("/signups", json=ADA)).status_code == 503
