"""Settings that keep tasks in the project's own database."""

import os
from pathlib import Path
from urllib.parse import urlsplit

import django

SECRET_KEY = "for this example only"
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "mysite.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

if django.VERSION < (6, 1):
    EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
else:
    MAILERS = {"default": {"BACKEND": "django.core.mail.backends.console.EmailBackend"}}

INSTALLED_APPS = ["headrace.integrations.django", "shop"]
if django.VERSION < (6,):
    INSTALLED_APPS += ["django_tasks"]

TASKS = {
    "default": {
        "BACKEND": "headrace.integrations.django.Backend",
        "OPTIONS": {"URL": os.environ.get("TASKS_URL")},
    }
}

if url := os.environ.get("DATABASE_URL"):
    parts = urlsplit(url)
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": parts.path[1:],
        "HOST": parts.hostname,
        "PORT": parts.port,
        "USER": parts.username,
        "PASSWORD": parts.password,
        "CONN_MAX_AGE": 600,
        "CONN_HEALTH_CHECKS": True,
    }
else:
    database = {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parents[1] / "shop.db",
        "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
    }
DATABASES = {"default": database}
