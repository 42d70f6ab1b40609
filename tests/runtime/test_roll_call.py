from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from uptrain.errors import UserError
from uptrain.runtime.roll_call import RollCall

SILENT_LOOKS = 40


@pytest.fixture
def processes(monkeypatch):
    for name in ("_SECONDS_BETWEEN_BEATS", "_SECONDS_BETWEEN_LOOKS"):
        monkeypatch.setattr(f"uptrain.runtime.roll_call.{name}", 0.01)
    monkeypatch.setattr("uptrain.runtime.roll_call._MOST_SILENT_LOOKS", SILENT_LOOKS)
    server = TCPStore("127.0.0.1", 0, is_master=True)
    calls = [RollCall(TCPStore("127.0.0.1", server.port), rank, 3) for rank in range(3)]
    yield calls
    for call in calls:
        call.leave()


def test_a_process_that_is_alive_is_waited_for_past_the_limit_on_silence(processes):
    processes[2].arrive()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(processes[1].meet)
        with pytest.raises(TimeoutError):
            waiting.result(timeout=3 * 0.01 * SILENT_LOOKS)
        processes[0].meet()
        waiting.result()


def test_one_that_died_is_named_even_while_another_is_at_work(processes):
    processes[2].arrive()
    processes[2].leave()
    with pytest.raises(UserError, match="Process 2 has stopped answering"):
        processes[1].meet()
