"""Put eval's everyday prompts to a chat model and its conversions, and keep their answers in chat.json."""

import argparse
import tempfile
from pathlib import Path

from measuring import record, run_uptrain

from uptrain.report.results import Results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("conversions", nargs="+", help="Folders, whose names label the answers.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        run_uptrain("eval", arguments.original, *arguments.conversions, "--tasks", "chat", "--out", out)
        answers = {
            Path(model.label).name: [each.model_dump(include={"asked", "response", "fault"}) for each in score.answers]
            for model in Results.read(Path(out)).models
            for score in model.scores.values()
        }
    record("chat", arguments.original, answers)


if __name__ == "__main__":
    main()
