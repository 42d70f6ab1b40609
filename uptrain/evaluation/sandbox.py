"""Run generated programs in bubblewrap: no network, none of the user's files or environment, and limits."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from uptrain.errors import UserError

_MEMORY_BYTES = 2**30
_FILE_BYTES = 2**24
_NOBODY = 65534

# Prints the secret only if the program runs to its end, so that exiting early with status 0 is no pass.
_RUNNER = f"""
import os, resource, sys
secret, program = sys.stdin.buffer.read().decode().split("\\n", 1)
if sys.argv[1] == "drop-root":
    os.setgroups([]); os.setgid({_NOBODY}); os.setuid({_NOBODY})
for name, limit in dict(AS={_MEMORY_BYTES}, FSIZE={_FILE_BYTES}, NPROC=0, CORE=0).items():
    if name != "AS" or sys.platform == "linux":
        resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
verdict, null = os.dup(1), os.open(os.devnull, os.O_WRONLY)
os.dup2(null, 1); os.dup2(null, 2)
exec(compile(program, "program", "exec"), {{}})
os.write(verdict, secret.encode())
"""


@dataclass(frozen=True)
class Sandbox:
    isolated: bool = True
    seconds: float = 10

    def require_working(self) -> None:
        problem = "it is not installed" if self.isolated and not shutil.which("bwrap") else self._run("pass")
        if problem is not None:
            raise UserError(
                f"HumanEval runs generated code, and its sandbox, bubblewrap, can't start: {problem}. Install it "
                "(`apt install bubblewrap`), leave humaneval out of --tasks, or accept the risk with "
                "--unsafe-no-sandbox."
            )

    def passes(self, program: str) -> bool:
        return self._run(program) is None

    def _run(self, program: str) -> str | None:
        """None if the program ran to its end, else what is known of the failure."""
        secret = secrets.token_hex(16)
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                self._command(),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=scratch,
                env={},
                start_new_session=True,
            )
            with suppress(subprocess.TimeoutExpired):
                process.communicate(f"{secret}\n{program}".encode(errors="replace"), timeout=self.seconds)
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            printed = output.read(1000).decode(errors="replace")
        return None if printed.endswith(secret) else " ".join(printed.split())

    def _command(self) -> list[str]:
        python = Path(sys.executable).resolve()
        if not python.is_relative_to(sys.base_prefix):  # A virtual environment with its own copy of the program.
            python = Path(sys.base_prefix, "bin", f"python{sys.version_info.major}.{sys.version_info.minor}")
        # The kernel exempts root from the limit on processes, even inside a user namespace.
        drop_root = self.isolated and os.geteuid() == 0
        run = [str(python), "-I", "-S", "-c", _RUNNER, "drop-root" if drop_root else "stay"]
        if not self.isolated:
            return run
        options = ["--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"]
        options += [f"--unshare-{kind}" for kind in ("net", "pid", "ipc", "uts")]
        options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if drop_root else ["--unshare-user"]
        options += ["--dev", "/dev"]
        options += ["--perms", "1777", "--size", str(_FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        for visible in ("/lib", "/lib64", "/usr/lib", "/usr/lib64", f"{sys.base_prefix}/lib", str(python)):
            options += ["--dir", str(Path(visible).parent), "--ro-bind-try", visible, visible]
        options += ["--remount-ro", "/", "--remount-ro", "/dev"]
        return [shutil.which("bwrap") or "bwrap", *options, *run]
