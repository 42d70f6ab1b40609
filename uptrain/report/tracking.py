"""W&B runs: online only when the user names a project, and never waiting at a login prompt."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# Read when wandb is imported. Without it, even an offline run reports its errors to a third party.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb

from uptrain.errors import UserError, one_line
from uptrain.runtime.folders import write_atomically
from uptrain.runtime.progress import log
from uptrain.settings.fields import Tracked


def _goes_online(project: str | None) -> bool:
    return project is not None and os.environ.get("WANDB_MODE") not in ("offline", "dryrun", "disabled")


def require_login(project: str | None) -> None:
    """Ask the server now about the key and the team, since a run starts only once the models are loaded."""
    if not _goes_online(project):
        return
    try:
        wandb.Settings(project=project)
        if not wandb.login(prompt=False, verify=False):
            raise UserError("--wandb-project needs a W&B login. Run `wandb login`, or leave it out to log offline.")
        api = wandb.Api()  # It verifies the key, which `login` does only once in a process.
        if (team := api.settings["entity"]) and not _may_log_to(api, team):
            raise UserError(f"This W&B key can't log to the team {team}. Correct WANDB_ENTITY, or join that team.")
    except wandb.Error as error:
        raise UserError(
            f"W&B can't be used: {one_line(error)}. Check the project's name, the key (`wandb login --relogin`) "
            "and the network, or leave out --wandb-project to log offline."
        ) from None


def _may_log_to(api: wandb.Api, team: str) -> bool:
    user = api.viewer
    if team.lower() in {str(name).lower() for name in (user.username, user.entity, *user.teams)}:
        return True
    try:
        return not api.team(team).read_only  # An organisation's service account is in no team.
    except KeyError:  # The client's way to say that there is none of that name.
        return False


@contextmanager
def tracked_run(job: str, folder: Path, settings: Tracked, group: str | None) -> Iterator[wandb.Run]:
    """A job that starts again in the same folder continues the same run."""
    (folder / "wandb").mkdir(exist_ok=True)
    id_file, online = folder / "wandb" / "run-id", _goes_online(settings.wandb_project)
    if not id_file.exists():
        write_atomically(id_file, secrets.token_hex(6))
    try:
        run = wandb.init(
            id=id_file.read_text(),
            resume="allow" if online else None,  # Offline, `wandb sync` joins the pieces by their id.
            project=settings.wandb_project or "uptrain",
            mode="online" if online else "offline",
            dir=folder.resolve(),  # W&B's own process may have another working folder.
            job_type=job,
            group=group,
            config=settings.model_dump(mode="json"),
            reinit="create_new",
            # The user asked to log results, not their code, console output or git remote.
            settings=wandb.Settings(silent=True, console="off", save_code=False, disable_git=True, x_disable_meta=True),
        )
    except wandb.Error as error:
        raise UserError(f"W&B could not start a run: {one_line(error)}") from None
    status = 1
    try:
        yield run
        status = 0
    finally:
        with _never_fatal():
            run.finish(exit_code=status)
            _remove_logs(folder / "wandb")


def _remove_logs(folder: Path) -> None:
    """They are full of local paths, the folder may be a checkpoint's, and `wandb sync` doesn't need them."""
    for link in folder.glob("debug*.log"):
        link.unlink()
    for logs in folder.glob("*run-*/logs"):
        shutil.rmtree(logs)


def log_step(run: wandb.Run, metrics: dict[str, float]) -> None:
    with _never_fatal():
        run.log(metrics, step=int(metrics["step"]))


@contextmanager
def _never_fatal() -> Iterator[None]:
    """W&B has a process of its own, which a job's SIGTERM also ends. Losing it must not cost the work."""
    try:
        yield
    except Exception as error:
        _warn_once(f"W&B has stopped logging, but the local files are complete: {type(error).__name__}.")


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
