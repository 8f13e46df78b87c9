import json
import os

from mysite import settings as site
from mysite.settings import *  # noqa: F403

changes = json.loads(os.environ.get("LAB_CHANGES", "{}"))
INSTALLED_APPS = [app for app in [*site.INSTALLED_APPS, "lab"] if app != changes.get("without")]
site.TASKS["default"] |= {"QUEUES": ["default", "mail"], **changes.get("tasks", {})}
site.database |= changes.get("database", {})
site.database.setdefault("OPTIONS", {}).update(changes.get("database_options", {}))
