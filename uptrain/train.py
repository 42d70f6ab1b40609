"""`accelerate launch uptrain/train.py`: the same as `uptrain train`, on as many processes as are launched."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a script, this folder comes first on the path, where our modules would shadow other packages.
    package = Path(__file__).resolve().parent
    if Path(sys.path[0]).resolve() == package:
        sys.path[0] = str(package.parent)

    from uptrain.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
