"""What every request goes through: who may ask, where it goes, and how a failure looks."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import anyio
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from headrace import ArgumentError, BrokerError, HeadraceError
from headrace.admin._admin import Admin
from headrace.admin._broker import UnableError
from headrace.admin._web.actions import ACTIONS
from headrace.admin._web.pages import PAGES
from headrace.admin._web.rendering import compile_templates, render
from headrace.admin._web.visit import Visit
from headrace.admin._web.watch import NotReadyError, Watch
from headrace.jobs import IntakePaused
from headrace.lowlevel import check_callable, printable

_Answer = Callable[[Visit], Awaitable[Response]]

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}
_FILES = {"page.css": "text/css", "page.js": "text/javascript", "icon.svg": "image/svg+xml"}
_NOTICE = "headrace_notice"
_LONGEST_NOTICE = 300
_PATIENCE = 8.0  # for a page. An action takes as long as it needs.


class Site:
    """The ASGI application. No route is reached without `authorize`."""

    def __init__(self, admin: Admin, authorize: Callable[[Request], Any]) -> None:
        check_callable("authorize", authorize, "request")
        self._authorize = authorize
        self._watch = Watch(admin)
        compile_templates()
        routes: list[tuple[str, _Answer, list[str]]] = [
            *((f"/{name}", partial(_file, name), ["GET"]) for name in _FILES),
            *((f"/{name}", partial(_page, name), ["GET"]) for name in PAGES),
            *((f"/ask-{name}", partial(_ask, name), ["GET", "POST"]) for name in ACTIONS),
            *((f"/do-{name}", partial(_do, name), ["POST"]) for name in ACTIONS),
        ]
        self._router = Router(
            [Route(path, partial(self._serve, answer), methods=m) for path, answer, m in routes]
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _serve(self, answer: _Answer, request: Request) -> Response:
        if inspect.isawaitable(access := self._authorize(request)):
            access = await access
        response: Response
        if access not in ("read", "write"):
            response = PlainTextResponse("You may not see this page.", 403)
        elif request.method == "POST" and not _is_same_origin(request):
            response = PlainTextResponse("Another site may not act here.", 403)
        else:
            visit = Visit(request, self._watch, may_write=access == "write")
            try:
                await visit.read_fields()
                response = await answer(visit)
            except (HeadraceError, PermissionError, TimeoutError) as error:
                response = _trouble(visit, error)
        response.headers.update(_HEADERS)
        return response


async def _file(name: str, _: Visit) -> Response:
    content = await anyio.Path(Path(__file__).with_name("static"), name).read_bytes()
    return Response(content, media_type=_FILES[name])


async def _page(name: str, visit: Visit) -> Response:
    with anyio.fail_after(_PATIENCE), visit.watch.serving():
        values = await PAGES[name](visit)
    notice = unquote(visit.request.cookies.get(_NOTICE, ""))
    response = HTMLResponse(render(name or "overview", visit, notice=notice, **values))
    if notice:
        response.delete_cookie(_NOTICE, visit.root)
    return response


async def _ask(name: str, visit: Visit) -> Response:
    visit.require_write()
    with anyio.fail_after(_PATIENCE), visit.watch.serving():
        plan = await ACTIONS[name](visit)
    return HTMLResponse(render("confirm", visit, plan=plan, action=name))


async def _do(name: str, visit: Visit) -> Response:
    visit.require_write()
    plan = await ACTIONS[name](visit)
    notice = quote(printable(await plan.run())[:_LONGEST_NOTICE])
    response = RedirectResponse(plan.back, 303)
    response.set_cookie(_NOTICE, notice, 30, path=visit.root, httponly=True, samesite="strict")
    return response


def _is_same_origin(request: Request) -> bool:
    """Browsers say so on HTTPS and loopback. Elsewhere they name the origin."""
    if (site := request.headers.get("sec-fetch-site")) is not None:
        return site == "same-origin"
    origin = request.headers.get("origin", "").partition("://")[2]
    return bool(origin) and origin == request.headers.get("host")


def _trouble(visit: Visit, error: Exception) -> Response:
    match error:
        case PermissionError():
            status, title = 403, "You may look, but not act"
        case BrokerError() | TimeoutError():
            status, title = 503, "The broker does not answer"
        case NotReadyError():
            status, title = 202, "One moment"
        case UnableError():
            status, title = 200, "This backend cannot do that"
        case ArgumentError() | IntakePaused():
            status, title = 400, "That cannot be done"
        case _:
            status, title = 404, "That is not there"
    detail = str(error) or f"There was no answer within {_PATIENCE:g} seconds."
    retries = status in (202, 503) and visit.request.method == "GET"
    page = render("trouble", visit, title=title, detail=detail, retries=retries)
    return HTMLResponse(page, status)
