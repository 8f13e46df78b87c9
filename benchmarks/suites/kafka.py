"""Apache Kafka: one partition, one handler, 256 B payloads"""

from collections.abc import Iterator
from functools import partial

from benchmarks.kafka_backlog import kafka_bench
from benchmarks.kafka_contenders import confluent_loop, faststream, headrace, plain_loop
from benchmarks.rounds import Comparison, against_peers, paired

PACKAGES = ["headrace", "faststream", "aiokafka", "confluent-kafka"]


def run(rounds: int) -> Iterator[Comparison]:
    # FastStream gets shorter topics of the same records, or each of its trials would take minutes.
    with kafka_bench() as bench:
        topic = bench.topic(300_000)
        trials = {
            "headrace": partial(bench.rate, headrace, topic),
            "plain loop": partial(bench.rate, plain_loop, topic),
            "confluent-kafka loop": partial(bench.rate, confluent_loop, topic),
            "FastStream": partial(bench.rate, faststream, bench.topic(3_000)),
        }
        targets = {"plain loop": 0.7, "FastStream": 10}
        yield from against_peers(
            "Kafka, consume and commit", "msg/s", paired(rounds, trials), targets
        )

        trials = {
            name: partial(bench.rate, partial(contender, slow=True), bench.topic(size, keys=1000))
            for name, contender, size in [
                ("headrace", headrace, 20_000),
                ("FastStream", faststream, 200),
            ]
        }
        title = "Kafka, 10 ms handler, 1,000 keys in order, concurrency=100"
        yield from against_peers(title, "msg/s", paired(rounds, trials), {"FastStream": 90})
