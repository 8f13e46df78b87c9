"""Every library gets the same database settings, with connections that persist."""

import os
from urllib.parse import urlsplit

LIBRARY, BROKER_URL = os.environ["LIBRARY"], os.environ["BROKER_URL"]

_APPS = {
    "headrace": ["django_tasks", "headrace.integrations.django"],
    "django-tasks-db": ["django_tasks", "django_tasks_db"],
    "procrastinate": ["procrastinate.contrib.django"],
    "celery": [],
}
_BACKENDS = {
    "headrace": {"BACKEND": "headrace.integrations.django.Backend", "OPTIONS": {"URL": BROKER_URL}},
    "django-tasks-db": {"BACKEND": "django_tasks_db.DatabaseBackend"},
}
_database = urlsplit(os.environ["DATABASE_URL"])

SECRET_KEY = "benchmark"
INSTALLED_APPS = ["django.contrib.contenttypes", *_APPS[LIBRARY], "benchmarks.django_project"]
TASKS = {"default": _BACKENDS.get(LIBRARY)}
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _database.path[1:],
        "HOST": _database.hostname,
        "PORT": _database.port,
        "USER": _database.username,
        "CONN_MAX_AGE": None,
    }
}
