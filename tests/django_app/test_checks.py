import pytest

from tests.django_app.project import Project


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"database_options": {"transaction_mode": None}}, '"transaction_mode": "IMMEDIATE"'),
        ({"database": {"NAME": ":memory:"}}, "needs Postgres or a SQLite file"),
        ({"tasks": {"OPTIONS": {"url": "redis://"}}}, "no option 'url': use URL"),
        ({"tasks": {"OPTIONS": {"URL": "memory://"}}}, "Leave the URL out"),
        ({"tasks": {"OPTIONS": {"URL": "rdis://:secret@host"}}}, "must begin with one of"),
        ({"tasks": {"OPTIONS": {"DATABASE": "other"}}}, "DATABASES has no 'other'"),
        ({"without": "headrace.integrations.django"}, "to INSTALLED_APPS"),
    ],
)
def test_a_setting_that_cannot_work_fails_the_check_and_names_the_fix(tmp_path, changes, fix):
    (project := Project(tmp_path)).change(**changes)
    output = project.manage("check", status=1)
    assert fix in output
    assert "secret" not in output
    assert "Traceback" not in output


def test_a_worker_refuses_a_queue_that_no_backend_has(tmp_path):
    assert "'male'" in Project(tmp_path).manage("headrace", "--queue", "male", status=2)
