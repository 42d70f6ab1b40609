"""Put eval's everyday prompts to a chat model and its conversions, and keep their answers in chat.json."""

import argparse

from measuring import evaluated, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("conversions", nargs="+", help="Folders, whose names label the answers.")
    arguments = parser.parse_args()
    answers = {
        name: [each.model_dump(include={"asked", "response", "fault"}) for each in score.answers]
        for name, model in evaluated(arguments.original, *arguments.conversions, "--tasks", "chat").items()
        for score in model.scores.values()
    }
    record("chat", arguments.original, answers)


if __name__ == "__main__":
    main()
