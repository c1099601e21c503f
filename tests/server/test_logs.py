"""What the server logs while it runs. test_faults.py reads the log of the command itself."""

import logging
import re
import time

from fd_backends.server import load_log
from tests.server.conftest import until


def test_the_load_is_logged_only_while_there_is_work(serve, caplog, monkeypatch):
    monkeypatch.setattr(load_log, "INTERVAL_SECONDS", 0.02)
    server, silent = serve(), serve(log_stats=False)
    caplog.set_level(logging.INFO, load_log.__name__)

    def lines():
        return [record.message for record in caplog.records if record.name == load_log.__name__]

    def totals():
        found = [re.search(r"prefix hits: (\d+) of (\d+)", line).groups() for line in lines()]
        return [sum(int(pair[at]) for pair in found) for at in (0, 1)]

    silent.complete()
    time.sleep(0.1)
    assert not lines()
    for _ in range(2):
        server.complete([*range(40)], max_tokens=400, ignore_eos=True)
    until(lambda: totals() == [32, 80])
    busy = r"and [1-9][\d.]* new tokens/s; 1 running, 0 waiting; cache [\d.]+% in use"
    assert any(re.search(busy, line) for line in lines())
