"""A project's own tests, under pytest-django."""

from redis import Redis

from tests.django_app.project import Project


def test_the_examples_tests_pass_and_leave_the_real_database_alone(tmp_path):
    project = Project(tmp_path, settings="mysite.settings")
    assert "4 passed" in project.pytest("shop")
    assert not (project.folder / "shop.db").exists()


def test_tasks_behave_as_django_documents_on_postgres(tmp_path, postgres_url):
    assert "warning" not in Project(tmp_path, database_url=postgres_url).pytest("lab")


def test_tasks_behave_so_on_sqlite_and_leave_the_real_redis_alone(tmp_path, own_redis):
    assert "warning" not in Project(tmp_path, tasks_url=own_redis.url).pytest("lab")
    with Redis.from_url(own_redis.url) as client:
        assert client.keys() == []
