"""Apache Kafka: one partition, one handler, 256 B payloads"""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.kafka_backlog import Bench, kafka_bench
from benchmarks.kafka_contenders import confluent_loop, faststream, headrace, plain_loop
from benchmarks.rounds import Comparison, paired
from benchmarks.trial import throughput

PACKAGES = ["headrace", "faststream", "aiokafka", "confluent-kafka"]


def run(rounds: int) -> Iterator[Comparison]:
    # FastStream gets shorter topics of the same records, or each of its trials would take minutes.
    with kafka_bench() as bench:
        topic = bench.topic(300_000)
        trials = {
            "headrace": partial(_rate, bench, headrace, topic),
            "plain loop": partial(_rate, bench, plain_loop, topic),
            "confluent-kafka loop": partial(_rate, bench, confluent_loop, topic),
            "FastStream": partial(_rate, bench, faststream, bench.topic(3_000)),
        }
        targets = {"plain loop": 0.7, "confluent-kafka loop": None, "FastStream": 10}
        yield from _compare("Kafka, consume and commit", paired(rounds, trials), targets)

        trials = {
            name: partial(_rate, bench, partial(contender, slow=True), bench.topic(size, keys=1000))
            for name, contender, size in [
                ("headrace", headrace, 20_000),
                ("FastStream", faststream, 200),
            ]
        }
        title = "Kafka, 10 ms handler, 1,000 keys in order, concurrency=100"
        yield from _compare(title, paired(rounds, trials), {"FastStream": 90})


def _rate(bench: Bench, contender: Callable, topic: str) -> float:
    group, backlog = bench.group(topic)
    return throughput(partial(contender, bench.servers, topic, group), backlog)


def _compare(
    scenario: str, rates: dict[str, list[float]], targets: dict[str, float | None]
) -> Iterator[Comparison]:
    for peer, target in targets.items():
        yield Comparison(scenario, "msg/s", rates["headrace"], peer, rates[peer], at_least=target)
