from importlib import import_module

import django

_PACKAGE = "django.tasks" if django.VERSION >= (6,) else "django_tasks"
task = import_module(_PACKAGE).task
signals = import_module(f"{_PACKAGE}.signals")
TaskResultDoesNotExist = import_module(f"{_PACKAGE}.exceptions").TaskResultDoesNotExist
