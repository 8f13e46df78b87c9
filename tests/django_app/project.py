"""The example site with one more app, `lab`, run in processes of its own.

Django's settings are global, so no test here sets it up in pytest's process.
"""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "django_site"


class Project:
    def __init__(self, folder, database_url="", tasks_url="", settings="lab.settings"):
        self.folder = folder / "site"
        ignore = shutil.ignore_patterns("shop.db*")
        shutil.copytree(EXAMPLE, self.folder, ignore=ignore)
        shutil.copytree(HERE / "lab", self.folder / "lab")
        self.variables = {
            **{name: each for name, each in os.environ.items() if name != "PYTEST_VERSION"},
            "DJANGO_SETTINGS_MODULE": settings,
            "DATABASE_URL": database_url,
            "TASKS_URL": tasks_url,
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
        }

    def change(self, **changes):
        """Update `database`, its `database_options`, or the `tasks` entry."""
        self.variables["LAB_CHANGES"] = json.dumps(changes)

    def python(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=95,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def manage(self, *arguments, status=0):
        return self.python("manage.py", *arguments, status=status)

    def script(self, text):
        return self.python("-c", f"from lab.shell import *\n{textwrap.dedent(text)}")

    def pytest(self, *arguments):
        return self.python(
            "-m", "pytest", "-q", "--tb=short", "-p", "pytest_django.plugin", *arguments
        )

    @contextmanager
    def running(self, name, *arguments):
        """A process that must end well when it is signalled. Gives the file with its output."""
        log, command = self.folder / f"{name}.log", [sys.executable, *arguments]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, cwd=self.folder, env=self.variables, stdout=output, stderr=output
            )
        try:
            yield log
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()
                print(log.read_text()[-6000:])
        assert process.returncode == 0

    def worker(self, *arguments):
        return self.running("worker", "manage.py", "headrace", *arguments)
