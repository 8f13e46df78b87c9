"""Django 6 checks its task backends only if `django.tasks` is imported by the time apps load."""

from lab import api  # noqa: F401
