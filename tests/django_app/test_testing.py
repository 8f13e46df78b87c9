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


def test_djangos_own_runner_works_with_handlers_that_load_early(tmp_path):
    project = Project(tmp_path)
    (project.folder / "lab/models.py").write_text("import lab.handlers")
    assert "Ran 1 test" in project.manage("test", "lab.tests.TestWithDjangosOwnClass")
    assert not (project.folder / "shop.db").exists()


def test_a_site_that_imports_test_tools_still_stores_its_tasks(tmp_path):
    (project := Project(tmp_path)).manage("migrate")
    result_id = project.script("""
        import django.test, pytest_django.asserts
        print(tasks.echo.enqueue().id)
    """)
    project.script(f"assert tasks.echo.get_result({result_id.strip()!r}).status == 'READY'")


def test_a_worker_process_of_a_test_never_reaches_the_real_database(tmp_path):
    (project := Project(tmp_path)).manage("migrate")
    assert "1 passed" in project.pytest("lab/process_tests.py")
