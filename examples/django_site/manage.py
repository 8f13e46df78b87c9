"""A shop in Django, with tasks, a handler and a schedule. It needs no server but its own.

python manage.py migrate
python manage.py headrace &
gunicorn mysite.wsgi &
curl -d item=tea localhost:8000/orders
pytest

Set DATABASE_URL to use Postgres, and TASKS_URL to keep the tasks in Redis.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    execute_from_command_line(sys.argv)
