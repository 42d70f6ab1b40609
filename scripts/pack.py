"""Pack what scripts/gpu needs on a machine with no network: the wheels that are installed here, and the checkout."""

import argparse
import ast
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
PACK = ROOT / "build/gpu-pack"
MOST_BYTES = 60 * 10**6
# What the GPU tests and the benchmarks import.
WANTED = ["accelerate", "datasets", "peft", "pydantic", "pytest", "rich", "sentencepiece", "transformers", "wandb"]
# There is no room for these, and PyTorch images for data science have them.
EXPECTED = {"aiohttp", "hf-xet", "numpy", "pandas", "pyarrow", "pygments", "pyyaml", "regex", "scipy", "torch"}


def with_requirements(names: list[str]) -> dict[str, str]:
    """Each package's version."""
    versions, waiting = {}, list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in versions and name not in EXPECTED:
            package = distribution(name)
            versions[name] = package.version
            requirements = map(Requirement, package.requires or [])
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return versions


def copy_checkout(copy: Path) -> None:
    """PyTorch's images trail Python's releases, so annotations are put off, and `except A, B` gets its brackets."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", ":!eval/results"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for file in copy.rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        tree.body.insert(bool(ast.get_docstring(tree)), ast.parse("from __future__ import annotations").body[0])
        file.write_text(ast.unparse(tree), encoding="utf-8")
    (copy / "eval/results").symlink_to((ROOT / "eval/results").relative_to(copy / "eval", walk_up=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="The version on the GPU machine, which runs Linux on x86-64.")
    options = ["--no-deps", "--only-binary=:all:", "--python-version", parser.parse_args().python, "--dest", PACK]
    options += [f"--platform=manylinux{glibc}_x86_64" for glibc in ("_2_28", "_2_17", "2014")]
    pins = [f"{name}=={version}" for name, version in with_requirements(WANTED).items()]
    shutil.rmtree(PACK, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "download", *options, *pins], check=True)
    # For its version, which every output records. The code that runs is the copy's.
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", PACK, ROOT], check=True)
    copy_checkout(PACK / "checkout")
    size = sum(file.stat().st_size for file in PACK.rglob("*"))
    print(f"{size / 1e6:.1f} MB are in {PACK}. Pack again after any change to the code.")
    if size > MOST_BYTES:
        sys.exit(f"That is over the limit of {MOST_BYTES / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
