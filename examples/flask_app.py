"""A Flask app publishes from plain threads, and a router in another process follows up.

gunicorn flask_app:app --preload --workers 2 --threads 4    # on local Redis, or $HEADRACE_URL
headrace run flask_app:router
curl localhost:8000/signups --json '{"email": "ada@example.com"}'
"""

import os
from dataclasses import dataclass

from flask import Flask, request

from headrace import BrokerError, Message, Router, blocking
from headrace.pubsub import from_url

# One bus serves every thread and every forked worker. Nothing connects until it is used.
bus = from_url(os.environ.get("HEADRACE_URL", "redis://localhost"))
app = Flask(__name__)
router = Router("accounts", bus)  # The web server imports it, and never starts it.


@dataclass
class Signup:
    email: str


@app.post("/signups")
def sign_up():
    match request.get_json():
        case {"email": str(email)}:
            message = Message.of(Signup(email), key=email)
        case _:
            return {"error": "Give an email address."}, 400
    try:
        blocking(bus).publish("signups", message)  # It returns once the broker has the message.
    except BrokerError:
        return {"error": "Try again shortly."}, 503
    return {"id": message.uuid}, 202


@router.handler("welcome", topic="signups", concurrency=8)
async def welcome(signup: Signup) -> None:
    print(f"Welcome, {signup.email}!", flush=True)
