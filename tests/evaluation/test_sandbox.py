import socket

import pytest

from tests import tiny
from uptrain.errors import UserError
from uptrain.evaluation.sandbox import Sandbox

pytestmark = tiny.needs_sandbox

SANDBOX = Sandbox()
OPEN = Sandbox(isolated=False)


def test_an_honest_program_passes():
    assert SANDBOX.passes("import hashlib, math, random, re, typing\nprint(hashlib.md5(b'a').hexdigest())")


@pytest.mark.parametrize(
    "program",
    [
        "assert False",
        "def broken(:",
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "bytearray(2**31)",
        "import os; os.fork()",
        "with open('big', 'wb') as file: file.write(bytes(2**25))",
    ],
)
def test_failing_exiting_early_or_passing_a_limit_is_no_pass(program):
    assert not SANDBOX.passes(program)


def test_an_endless_program_is_stopped():
    assert not Sandbox(seconds=0.5).passes("while True: print('x' * 1000)")


def test_files_can_be_neither_read_nor_written(tmp_path):
    (tmp_path / "private").write_text("text")
    read, write = f"open({str(tmp_path / 'private')!r})", f"open({str(tmp_path / 'new')!r}, 'w')"
    assert not SANDBOX.passes(read) and not SANDBOX.passes(write)
    assert not (tmp_path / "new").exists()
    assert OPEN.passes(read)


def test_the_environment_is_hidden(monkeypatch):
    monkeypatch.setenv("PRIVATE", "text")
    assert SANDBOX.passes("import os; assert 'PRIVATE' not in os.environ")


def test_there_is_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket; socket.socket().connect({server.getsockname()})"
        assert not SANDBOX.passes(program)
        assert OPEN.passes(program)


def test_a_missing_sandbox_is_reported(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match="not installed"):
        SANDBOX.require_working()
