"""A report's tables, in the order in which the terminal, the page and W&B show them."""

from uptrain.report import details, summary, verdict
from uptrain.report.results import Results
from uptrain.report.summary import Table

_TOO_LONG_FOR_A_TERMINAL = ("recall_by_depth", "chat_answers", "flipped")


def tables_of(results: Results) -> dict[str, Table]:
    """Only those that have rows."""
    tables = {
        "choices": verdict.choices_table(results),
        "making": details.making_table(results),
        "scores": summary.scores_table(results, intervals=True),
        "changes": summary.changes_table(results),
        "perplexity_by_position": details.positions_table(results),
        "recall_by_length": details.lengths_table(results),
        "recall_by_depth": details.depths_table(results),
        "chat_faults": details.faults_table(results),
        "chat_answers": details.conversations_table(results),
        "flipped": summary.flips_table(results),
    }
    return {name: table for name, table in tables.items() if table.rows}


def as_text(results: Results) -> str:
    tables = tables_of(results) | {"scores": summary.scores_table(results)}
    sections = [
        verdict.headline(results),
        "\n".join(map(str, filter(None, [*verdict.findings(results), verdict.reach_note(results)]))),
        *(table for name, table in tables.items() if name not in _TOO_LONG_FOR_A_TERMINAL),
        "\n".join(summary.method_notes(results)),
        verdict.gate(results),
    ]
    return "\n\n".join(map(str, filter(None, sections)))
