"""The real W&B client, against a stand-in for its server on 127.0.0.1."""

import json
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from tests.training.runs import run
from uptrain.errors import UserError
from uptrain.report.tracking import require_login, wandb

KEY = "a" * 40
VIEWER = dict.fromkeys(("id", "name", "username", "entity"), "ana")
VIEWER |= dict.fromkeys(("email", "admin", "flags", "deletedAt", "apiKeys"))
VIEWER |= {"teams": {"edges": [{"node": {"name": "ours"}}]}}
TEAM = dict.fromkeys(("id", "name", "defaultAccess"), "team") | {"storageBytes": 0, "members": []}
TEAM |= dict.fromkeys(("available", "photoUrl", "entityType", "isPaid"))
TEAM |= dict.fromkeys(("readOnlyAdmin", "isTeam", "privateOnly", "codeSavingEnabled"), False)
TEAMS = {"theirs": TEAM | {"readOnly": True}, "open-to-us": TEAM | {"readOnly": False}}


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        is_known = self.headers["Authorization"] == f"Basic {b64encode(f'api:{KEY}'.encode()).decode()}"
        answer = {"errors": [{"message": "user is not logged in"}]}
        if is_known and self.path == "/graphql":
            name = (json.loads(asked).get("variables") or {}).get("name")
            answer = {"data": {"entity": TEAMS.get(name)} if name else {"viewer": VIEWER}}
        self.send_response(200 if is_known else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """The client reads its environment once in a session, so each test has its own."""
    wandb.teardown()
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as running:
        Thread(target=running.serve_forever, kwargs={"poll_interval": 0.01}).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{running.server_port}")
        yield
        wandb.teardown()
        running.shutdown()


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("key", "team", "project", "cause"),
    [
        ("b" * 40, "ours", "mine", "Failed to verify"),
        ("short", "ours", "mine", r"40\+ characters"),
        (KEY, "theirs", "mine", "can't log to the team theirs"),
        (KEY, "misspelt", "mine", "can't log to the team misspelt"),
        (KEY, "ours", "ours/mine", "Invalid project name"),
    ],
    ids=["wrong key", "cut key", "another's team", "no such team", "project"],
)
def test_a_mistake_is_found_before_the_model_is_even_looked_for(key, team, project, cause, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("WANDB_ENTITY", team)
    with pytest.raises(UserError, match=cause) as refusal:
        run("./no/such/model", "self", wandb_project=project)
    assert key not in str(refusal.value)


@pytest.mark.usefixtures("server")
def test_a_good_key_passes_for_its_own_teams_alone(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    require_login("mine")
    for team in ("ana", "Ours", "open-to-us"):
        monkeypatch.setenv("WANDB_ENTITY", team)
        require_login("mine")
    monkeypatch.setenv("WANDB_ENTITY", "theirs")
    with pytest.raises(UserError, match="team theirs"):
        require_login("mine")
