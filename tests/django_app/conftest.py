import pytest

from tests.django_app.project import Project


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def project(request, tmp_path):
    """A migrated project, with its tasks in each place that can keep them."""
    if request.param == "postgres":
        made = Project(tmp_path, database_url=request.getfixturevalue("postgres_url"))
    elif request.param == "redis":
        made = Project(tmp_path, tasks_url=request.getfixturevalue("own_redis").url)
    else:
        made = Project(tmp_path)
    made.manage("migrate")
    return made
