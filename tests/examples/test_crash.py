import re
import subprocess
import sys

import pytest

from examples import crash


@pytest.mark.slow
def test_a_killed_worker_leaves_no_order_missing():
    output = subprocess.check_output([sys.executable, crash.__file__], text=True)
    assert int(re.search(r"it held (\d+) orders", output)[1]) > 0
    assert "1000 invoices: 0 missing, 0 twice, 0 out of order." in output
