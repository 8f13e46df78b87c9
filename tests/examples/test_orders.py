import subprocess
import sys

import pytest

from examples import orders


@pytest.mark.parametrize("backend", ["memory", "redis"])
def test_every_order_is_invoiced_and_the_one_that_failed_keeps_its_place(request, backend):
    url = "memory://" if backend == "memory" else request.getfixturevalue("own_redis").url
    command = [sys.executable, orders.__file__, url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count("Invoice(") == 6
    assert output.index("did not answer") < output.index("order_id=2") < output.index("order_id=5")
