"""A web service whose router lives in its lifespan: a request publishes, and a handler follows up.

uvicorn fastapi_service:create_app --factory    # in memory, or on the broker in $HEADRACE_URL
curl localhost:8000/signups --json '{"name": "Ada", "email": "ada@example.com"}'
curl localhost:8000/welcomed

tests/examples/test_fastapi_service.py tests it without a server or a broker.
"""

import os
from collections import deque
from contextlib import asynccontextmanager

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel

from headrace import BrokerError, Message, Router
from headrace.pubsub import from_url


class Signup(BaseModel):
    name: str
    email: str


def create_app(bus=None) -> FastAPI:
    bus = bus or from_url(os.environ.get("HEADRACE_URL", "memory://"))
    router = Router("accounts", bus)  # It has no SignalsHandler: signals are the web server's.
    recent: deque[str] = deque(maxlen=100)

    @router.handler("welcome", topic="signups", publish_to="emails", concurrency=8)
    async def welcome(signup: Signup) -> dict[str, str]:
        recent.append(signup.name)
        return {"to": signup.email, "subject": f"Welcome, {signup.name}!"}

    @asynccontextmanager
    async def lifespan(_: FastAPI):
        async with router:  # Subscribed before the first request, and drained after the last.
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/signups", status_code=202)
    async def sign_up(signup: Signup) -> dict[str, str]:
        message = Message.of(signup, key=signup.email)
        try:
            await bus.publish("signups", message)
        except BrokerError as error:
            raise HTTPException(503, "Try again shortly.") from error
        return {"id": message.uuid}

    @app.get("/welcomed")
    async def welcomed() -> list[str]:
        return list(recent)

    return app
