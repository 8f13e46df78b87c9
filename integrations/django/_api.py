"""Django's tasks API, which is `django.tasks` from Django 6, and the backport before."""

from importlib import import_module

import django

from headrace.lowlevel import needs_extra

_PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"

with needs_extra("django"):
    tasks = import_module(_PACKAGE)

base = import_module(f"{_PACKAGE}.base")
backends = import_module(f"{_PACKAGE}.backends.base")
exceptions = import_module(f"{_PACKAGE}.exceptions")
signals = import_module(f"{_PACKAGE}.signals")
normalize_json = base.normalize_json
