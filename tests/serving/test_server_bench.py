"""bench against a stand-in server on 127.0.0.1, and against llama-server where it is on the PATH."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx2
import pytest

from tests import tiny
from uptrain.cli import main
from uptrain.serving.client import Completion
from uptrain.serving.server_bench import decode_speed, most_at_once, prefill_speed
from uptrain.settings.bench import KEY_VARIABLE

KEY = "key-for-tests"


class StandIn(ThreadingHTTPServer):
    """`fault` names the one way in which it misbehaves."""

    def __init__(self, fault=None, models=({"id": "tiny", "max_model_len": 256},), key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fault, self.models, self.key, self.requests, self.keys_seen = fault, models, key, [], set()
        self.address = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body, missing_bytes=0):
        self.send_response(status)
        self.send_header("Content-Length", len(body.encode()) + missing_bytes)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_GET(self):
        self.server.keys_seen.add(self.headers["Authorization"])
        if self.server.key and self.headers["Authorization"] != f"Bearer {self.server.key}":
            return self.reply(401, "{}")
        if self.path != "/v1/models":
            return self.reply(404, "")
        self.reply(200, "<html>" if self.server.fault == "web page" else json.dumps({"data": self.server.models}))

    def do_POST(self):
        fault, request = self.server.fault, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        if fault == "too long" or (fault == "shares a cache" and request["max_tokens"] > 32):
            return self.reply(400, f"\x1b[2JThe context is full for {self.headers['Authorization']}")
        new = 3 if fault == "stops early" else request["max_tokens"]
        usage = {"prompt_tokens": 9 if fault == "cuts" else len(request["prompt"]), "completion_tokens": new}
        pieces = [{"choices": [{"text": "a"}]}] * (1 if fault == "one piece" else new)
        pieces += {"fails": [{"error": {"message": "out of memory"}}], "no count": []}.get(fault, [{"usage": usage}])
        stream = "".join(f"data: {json.dumps(piece)}\n\n" for piece in pieces)
        self.reply(200, f": a comment\n\n{stream}data: [DONE]\n\n", missing_bytes=fault == "dies")


@pytest.fixture
def stand_in():
    def start(**options):
        server = servers.enter_context(StandIn(**options))
        Thread(target=server.serve_forever, args=[0.01]).start()
        servers.callback(server.shutdown)
        return server

    with ExitStack() as servers:
        yield start


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def timed(capsys):
    def run(*arguments):
        assert main(["bench", *arguments, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(["bench", "--batches", "1", *arguments]) == 1
        return capsys.readouterr().err

    return run


def test_speeds_leave_out_waiting_and_other_requests_prefill():
    first = Completion(sent=0, arrivals=[1, 5, 5.5, 6, 6.5], tokens=5)
    in_pairs = Completion(sent=0, arrivals=[5, 6, 7, 7.1], tokens=8)
    queued = Completion(sent=0, arrivals=[8, 9, 10], tokens=3)
    assert prefill_speed([first, in_pairs], 100) == 200 / 5
    assert decode_speed([first, in_pairs]) == 2 + 2
    assert decode_speed([first, in_pairs, queued]) is None
    assert most_at_once([first, in_pairs, queued]) == 2


def test_servers_get_the_same_lengths_and_never_the_same_prompt(stand_in, timed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    first, second = stand_in(), stand_in(models=[{"id": "a"}, {"id": "b", "meta": {"n_ctx": 200}}])
    names = [first.address, f"{second.address}/v1/#b"]
    result = timed(*names, "--batches", "3,1")
    assert result["models"] == dict(zip(names, ["tiny", "b"], strict=True))
    cases = [(batch, context, name) for batch in (1, 3) for context in (128, 200) for name in names]
    assert [(row["batch"], row["context"], row["server"]) for row in result["served"]] == cases
    for server, model in ((first, "tiny"), (second, "b")):
        lengths = {(each["model"], len(each["prompt"]) + each["max_tokens"]) for each in server.requests}
        assert lengths == {(model, 126), (model, 198)} and server.keys_seen == {None}
        assert len({tuple(each["prompt"][:16]) for each in server.requests}) == len(server.requests)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("too long", "Give shorter --contexts"),
        ("cuts", "cut a prompt of 222 tokens to 9"),
        ("stops early", "stopped after 3 of 32 tokens"),
        ("fails", "out of memory"),
        ("dies", "stopped answering"),
        ("no count", "without a count"),
        ("one piece", "all at once"),
        ("web page", "doesn't answer as an OpenAI-compatible server"),
    ],
)
def test_a_server_that_cannot_be_timed_is_named_with_the_cause(stand_in, refusal, monkeypatch, fault, message):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    sound, faulty = stand_in(), stand_in(fault=fault)
    said = refusal(sound.address, faulty.address)
    assert message in said and faulty.address in said and KEY not in said and "\x1b" not in said
    assert len(sound.requests) <= 1


def test_a_batch_that_a_server_has_no_room_for_costs_no_other_figure(stand_in, timed, capsys):
    sound, small = stand_in(), stand_in(fault="shares a cache")
    arguments = (sound.address, small.address, "--batches", "1,5", "--contexts", "256")
    rows = timed(*arguments)["served"]
    assert [bool(row["prefill_tokens_per_second"]) for row in rows] == [True, True, True, False]
    assert main(["bench", *arguments]) == 0
    assert f"{small.address} had no room for 5 requests at context 256" in capsys.readouterr().out


def test_mistakes_are_refused_before_any_completion(stand_in, refusal, source):
    server, several = stand_in(), stand_in(models=[{"id": "a"}, {"id": "b"}])
    assert "more than the 256" in refusal(server.address, "--contexts", "1k")
    assert "serves a, b" in refusal(several.address) and "serves tiny" in refusal(f"{server.address}#other")
    assert "404" in refusal(f"{server.address}/elsewhere")
    assert "only one kind" in refusal(server.address, str(source))
    assert "at most 1,000" in refusal(server.address, "--batches", "5000")
    assert "Can't reach" in refusal("http://127.0.0.1:port")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Is a server running" in refusal(server.address, f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert not server.requests


def test_a_key_comes_from_its_variable_alone_and_is_never_shown(stand_in, refusal, timed, monkeypatch):
    address = stand_in(key=KEY).address
    for with_key in (address.replace("//", f"//me:{KEY}@"), f"{address}?key={KEY}"):
        assert KEY_VARIABLE in (said := refusal(with_key)) and KEY not in said
    assert "needs an API key" in refusal(address)
    for wrong, message in ((f"{KEY}2", "refused the API key"), (f"{KEY}\n2", "can't be sent")):
        monkeypatch.setenv(KEY_VARIABLE, wrong)
        assert message in (said := refusal(address)) and KEY not in said
    monkeypatch.setenv(KEY_VARIABLE, f"{KEY}\n")
    assert KEY not in json.dumps(timed(address, "--batches", "1"))


@contextmanager
def llama_server(file, *flags):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --api-key {KEY} -t 1"
    with subprocess.Popen(["llama-server", "-m", file, *options.split(), *flags]) as process:
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                assert process.poll() is None
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def is_ready(address):
    with suppress(httpx2.ConnectError):
        return httpx2.get(f"{address}/health").is_success


@pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
def test_llama_server_is_timed_up_to_its_context(tmp_path, timed, refusal, capsys, monkeypatch):
    source = tiny.save(tiny.model(max_position_embeddings=256), tmp_path / "source")
    assert main(["export", str(source), "--gguf", "model.gguf"]) == 0
    with llama_server("model.gguf", "-np", "1", "-c", "256") as address:
        assert "needs an API key" in refusal(address)
        monkeypatch.setenv(KEY_VARIABLE, KEY)
        assert "--contexts" in refusal(address, "--contexts", "1k")
        rows = timed(address, "--batches", "1", "--contexts", "64,256")["served"]
        assert [row["context"] for row in rows] == [64, 256]
        assert all(row["prefill_tokens_per_second"] > 0 and row["decode_tokens_per_second"] > 0 for row in rows)
        assert main(["bench", address, "--batches", "8", "--contexts", "64"]) == 0
        assert "did not keep 8 requests decoding together" in capsys.readouterr().out
    assert "Is a server running" in refusal(address)
    with llama_server("model.gguf") as address:  # As the model's card starts it.
        assert main(["bench", address, "--batches", "1,8"]) == 0
        assert "had no room for 8 requests at context 256" in capsys.readouterr().out
