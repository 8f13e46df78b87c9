"""Apache Kafka: one partition, one handler, 256 B payloads"""

from collections.abc import Iterator
from functools import partial

from benchmarks.environments import BASELINE, baseline
from benchmarks.go_contenders import watermill_on_kafka
from benchmarks.kafka_backlog import kafka_bench
from benchmarks.kafka_contenders import faststream, headrace, plain_loop
from benchmarks.rounds import Comparison, against_peers, paired, sized
from tests.go.program import built

PACKAGES = ["faststream", "aiokafka", "go", "watermill", "watermill-kafka"]


def run(rounds: int) -> Iterator[Comparison]:
    with kafka_bench() as bench:
        long, short = bench.topic(sized(200_000)), bench.topic(sized(1_500))
        trials = {
            "headrace": partial(bench.rate, headrace, long),
            "Watermill": lambda: bench.rate(partial(watermill_on_kafka, built()), long),
            BASELINE: partial(bench.rate, headrace, long, baseline),
            "FastStream": partial(bench.rate, faststream, short),
            "plain loop": partial(bench.rate, plain_loop, long),
            "awaits": partial(bench.rate, partial(headrace, awaits=True), long),
        }
        rates = paired(rounds, trials)
    awaiting = {"headrace": rates.pop("awaits", [])} | {
        name: rates[name] for name in rates.keys() & {"Watermill"}
    }
    yield from against_peers("Kafka, never awaits", "msg/s", rates)
    yield from against_peers("Kafka, awaits once", "msg/s", awaiting)
