import subprocess
import sys


def test_the_orders_example_runs_on_kafka_by_its_url_alone(own_kafka, pytestconfig):
    command = [sys.executable, "examples/orders.py", f"{own_kafka.url}?create_topics=true"]
    for _ in range(2):
        result = subprocess.run(
            command, cwd=pytestconfig.rootpath, capture_output=True, text=True, timeout=50
        )
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("Invoice(order_id=") == 6
        assert "All 6 orders are invoiced." in result.stdout
