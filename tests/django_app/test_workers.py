"""Real workers, and real places to keep tasks."""

import shutil
import sqlite3
from contextlib import closing

import httpx
import pytest

from tests.django_app.project import Project
from tests.support.ports import free_port
from tests.support.waiting import wait_until


def test_the_site_runs_under_gunicorn_and_a_rolled_back_task_never_runs(project):
    project.variables["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
    project.variables["PYTHONUNBUFFERED"] = "1"
    address = f"127.0.0.1:{free_port()}"
    gunicorn = ["-m", "gunicorn", "mysite.wsgi", "-b", address, "--preload", "-w2", "--threads=2"]
    with (
        project.worker() as worker_log,
        project.running("web", *gunicorn) as web_log,
        httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client,
    ):
        wait_until(lambda: "Listening at" in web_log.read_text())
        replies = [client.post("/orders", data={"item": item}) for item in ["caviar", "tea"] * 5]
        assert [reply.status_code for reply in replies] == [409, 201] * 5
        for reply in replies[1::2]:
            path = f"/receipts/{reply.json()['receipt']}"
            wait_until(lambda path=path: client.get(path).json()["status"] == "SUCCESSFUL")
            assert client.get(path).json()["text"] == "Thank you for ordering tea."
    assert worker_log.read_text().count("Subject: Your receipt") == 5
    project.script("""
        counts = blocking(tasks.echo.get_backend().jobs()).counts()
        assert (counts.pop("done"), counts.pop("queued"), sum(counts.values())) == (5, 5, 0)
    """)


def test_tasks_of_every_kind_run_in_a_worker(project):
    with project.worker("--queue", "default"):
        project.script("""
            from lab.elsewhere import double
            mail = tasks.echo.using(queue_name="mail").enqueue()
            with transaction.atomic():
                at_once = [double.enqueue(21) for _ in range(4)]
            assert [ended(each).return_value for each in at_once] == [42] * 4
            assert ended(tasks.succeed_at.enqueue(2, 0.1)).return_value[0] == 2
            assert ended(tasks.fail.enqueue("query")).status == "FAILED"
            [error] = ended(tasks.fail_async.enqueue()).errors
            assert error.exception_class is tasks.OutOfTeaError
            for result in [tasks.meet.enqueue() for _ in range(3)]:
                assert ended(result).status == "SUCCESSFUL"

            due = timezone.now() + timedelta(seconds=0.5)
            deferred = ended(tasks.echo.using(run_after=due).enqueue())
            assert deferred.started_at > due - timedelta(seconds=0.01)

            with transaction.atomic():
                waiting = tasks.count_orders.enqueue()
                assert tasks.echo.get_result(deferred.id).status == "SUCCESSFUL"
                time.sleep(0.3)
                Order.objects.create(item="tea")
                waiting.refresh()
                assert waiting.status == "READY"
            assert ended(waiting).return_value == 1

            from lab.handlers import sums
            total = blocking(sums).submit(0, after=blocking(sums).submit_many([1, 2, 3]))
            assert blocking(sums).result(total, timeout=60) == 6

            mail.refresh()
            assert mail.status == "READY"
            drain()
            mail.refresh()
            assert mail.status == "SUCCESSFUL"
        """)


def test_several_processes_share_the_tasks_also_those_that_only_views_import(tmp_path):
    (project := Project(tmp_path)).manage("migrate")
    shutil.copy(project.folder / "lab/elsewhere.py", project.folder / "no_app.py")
    with (project.folder / "shop/views.py").open("a") as views:
        views.write("import no_app\n")
    with project.worker("--workers", "2") as log:
        wait_until(lambda: log.read_text().count("router running") == 2)
        project.script("import no_app; assert ended(no_app.double.enqueue(2)).return_value == 4")


def test_a_worker_trims_the_endings_that_nobody_reads(tmp_path):
    (project := Project(tmp_path)).change(tasks={"OPTIONS": {"KEEP_FOR": 0.1}})
    project.manage("migrate")
    project.script("blocking(bus).publish('tasks.default.finished', Message()); time.sleep(0.2)")
    with project.worker(), closing(sqlite3.connect(project.folder / "shop.db")) as database:
        wait_until(
            lambda: database.execute("SELECT 1 FROM headrace_topics WHERE trimmed").fetchall()
        )


def test_the_migration_makes_the_tables_and_a_slow_query_is_no_outage(tmp_path, postgres_url):
    (project := Project(tmp_path, database_url=postgres_url)).manage("migrate")
    assert "No changes" in project.manage("makemigrations", "--check")
    project.script("blocking(bus).check_storage()")
    with project.worker():
        project.script("assert ended(tasks.fail.enqueue('timeout')).status == 'FAILED'")


@pytest.mark.parametrize(
    ("stop", "changes"),
    [
        ("stop", {"database": {"CONN_HEALTH_CHECKS": False}}),
        ("kill", {"database": {"CONN_MAX_AGE": 0}, "database_options": {"pool": {"timeout": 2}}}),
    ],
    ids=["persistent", "pool"],
)
def test_a_restart_of_postgres_under_load_fails_nothing(tmp_path, own_postgres, stop, changes):
    (project := Project(tmp_path, database_url=own_postgres.url)).change(**changes)
    project.manage("migrate")
    project.script("""
        with transaction.atomic():
            for number in range(400):
                item, kind = Order.objects.create(item=str(number)).item, number % 5
                if kind < 2:
                    tasks.finish.enqueue(item, bool(kind))
                elif kind == 2:
                    tasks.finish_async.enqueue(item)
                else:
                    topic = "plain" if kind == 3 else "async"
                    blocking(bus).publish_in(connection, topic, Message(item))
    """)

    def count(rows):
        return own_postgres.run(f"SELECT count(*) FROM {rows}")[0][0]

    with project.worker("--concurrency", "4") as log:
        wait_until(lambda: count("shop_order WHERE state = 'done'") > 20)
        getattr(own_postgres, stop)()
        wait_until(lambda: "waiting for Django's database" in log.read_text())
        own_postgres.start()
        wait_until(lambda: count("shop_order WHERE state = 'done'") == 400)
        wait_until(lambda: count("headrace.job_status WHERE state = 'done'") == 240)
    assert count("headrace.topics WHERE name = 'poison' AND written > 0") == 0


def test_any_router_in_the_process_replaces_a_connection_that_was_cut(tmp_path, postgres_url):
    project = Project(tmp_path, database_url=postgres_url)
    project.change(database={"CONN_HEALTH_CHECKS": False})
    project.script("""
        import anyio
        from asgiref.sync import sync_to_async
        from headrace import Depends
        from headrace.middlewares import PoisonQueue
        from headrace.pubsub import from_url

        def query(statement):
            with connection.cursor() as cursor:
                return cursor.execute(statement).fetchone()[0]

        def session() -> int:
            return query("SELECT pg_backend_pid()")

        other, sessions = from_url("memory://"), []
        router = Router("other", other)
        router.add_middleware(PoisonQueue("poison", max_attempts=1))

        @router.handler("plain", topic="plain")
        def plain(_: str, number: int = Depends(session)) -> None:
            sessions.append(number)

        @router.handler("async", topic="async")
        async def on_loop(_: str) -> None:
            sessions.append(await sync_to_async(session)())

        async def main():
            async with router:
                for topic in ["plain", "plain", "cut", "plain", "async"]:
                    if topic == "cut":
                        cut = f"SELECT pg_terminate_backend({sessions[0]}, 9000)"
                        await sync_to_async(query)(cut)
                    await other.publish(topic, Message("go"))
                    await other.join()

        anyio.run(main)
        assert other.messages("poison") == []
        assert len(sessions) == 4 and sessions[0] == sessions[1] != sessions[2], sessions
        while query(f"SELECT count(*) FROM pg_stat_activity WHERE pid = {sessions[3]}"):
            time.sleep(0.05)
    """)
