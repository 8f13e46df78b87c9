"""Apache Kafka beside Go's Watermill: one partition, one handler, 256 B payloads"""

from collections.abc import Iterator
from functools import partial

from benchmarks.go_contenders import watermill
from benchmarks.kafka_backlog import kafka_bench
from benchmarks.kafka_contenders import headrace
from benchmarks.rounds import Comparison, against_peers, paired
from tests.go.program import built

PACKAGES = ["headrace", "aiokafka", "go", "watermill", "watermill-kafka"]


async def theirs(program: str, servers: str, topic: str, group: str) -> None:
    await watermill(program, f"kafka://{servers}", topic, group)


def run(rounds: int) -> Iterator[Comparison]:
    contenders = {"headrace": headrace, "Go's Watermill": partial(theirs, built())}
    with kafka_bench() as bench:
        topic = bench.topic(300_000)
        trials = {name: partial(bench.rate, each, topic) for name, each in contenders.items()}
        return against_peers("Kafka, consume and commit", "msg/s", paired(rounds, trials), {})
