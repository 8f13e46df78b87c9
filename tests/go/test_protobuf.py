import pytest
from google.protobuf.api_pb2 import Mixin
from google.protobuf.duration_pb2 import Duration

from headrace import Router, by_type, event
from headrace.integrations.protobuf import Protobuf

pytestmark = pytest.mark.anyio

# Watermill names an event by its Go package and type.
event("apipb.Mixin", key="name")(Mixin)
event("durationpb.Duration")(Duration)


async def test_protobuf_events_go_both_ways_with_watermills_marshaler(bus, go, topic):
    async def on_mixin(mixin: Mixin):
        return Mixin(name=mixin.name, root=mixin.root.upper())

    async def on_duration(duration: Duration):
        return Duration(seconds=-duration.seconds)

    # The last has only defaults, and so an empty payload.
    inputs = [{"mixin": {"name": "é", "root": "a"}}, {"duration": {"seconds": 7}}, {"duration": {}}]
    await go("publish-proto", topic, inputs=inputs).finished()
    router = Router("python", bus, codec=Protobuf())
    router.add_handler("h", by_type(on_mixin, on_duration), topic=topic, publish_to=f"{topic}.out")
    async with router:
        printed = await go("print-proto", f"{topic}.out").printed(3)

    assert printed == [
        {"mixin": {"name": "é", "root": "A"}},
        {"duration": {"seconds": -7}},
        {"duration": {}},
    ]
