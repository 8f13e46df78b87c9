"""The web page: Starlette and Jinja2, rendered on the server."""

from headrace.admin._web.site import Site

__all__ = ["Site"]
