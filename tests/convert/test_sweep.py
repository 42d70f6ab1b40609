import json
import shlex
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.conversions import fit_briefly, shaped
from uptrain.cli import main
from uptrain.convert.fit import closed_form
from uptrain.convert.fit.effort import Plan
from uptrain.convert.sweep import probes, sweep
from uptrain.convert.sweep.results import CHART, RESULTS
from uptrain.settings import SweepSettings


@pytest.fixture
def calibrations(monkeypatch):
    fit_briefly(monkeypatch, Plan(window=64, held_out=2, calibration=6, steps=1))
    seen, real = [], closed_form.analyse
    monkeypatch.setattr(closed_form, "analyse", lambda *arguments: (seen.append(1), real(*arguments))[1])
    return seen


def test_one_calibration_serves_every_shape_and_the_printed_command(source, corpus, calibrations, monkeypatch, capsys):
    Path("uptrain.yaml").write_text("convert: {groups: 2, widen: 2, window: 16}\nsweep: {out: source-sweep}")
    assert (
        main(["sweep", str(source), "--cache", "50%,25%", "--calibration", str(corpus), "--round-others", "fp8"]) == 0
    )
    printed, stored = capsys.readouterr().out, Path("source-sweep", RESULTS).read_text()
    rows = {(row["kind"], row["rounding"], row["cache"]): row for row in json.loads(stored)["candidates"]}
    kl = {key: row["scores"]["kl"] for key, row in rows.items()}
    assert len(rows) == 10 and kl["original", None, 1] == 0 < kl["original", "fp8", 0.5]
    for kind in ("latent", "grouped"):
        assert kl[kind, None, 0.5] < kl[kind, None, 0.25] != kl[kind, "fp8", 0.125]
        assert rows[kind, None, 0.25]["requests"] > 3.9 * rows["original", None, 1]["requests"]
    assert "with its cache in fp8 loses less" in printed and str(source.parent) not in stored
    half, quarter = json.loads(stored)["best"]
    assert (half["stacked"], quarter["stacked"]) == (None, half["options"] + " + fp8")
    assert f"{quarter['stacked']} loses less" in printed and "which loads in transformers" in printed
    assert b"original, rounded" in Path("source-sweep", CHART).read_bytes()

    command = shlex.split(next(line for line in printed.splitlines() if " convert " in line))
    arguments = command[command.index("convert") :]
    assert main([*arguments, "--out", "reused"]) == 0 and len(calibrations) == 1
    assert arguments[-2:] == ["--recipe", "none"]
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    assert main([*arguments, "--out", "afresh"]) == 0 and len(calibrations) == 2
    torch.testing.assert_close(*(tiny.weights(Path(name)) for name in ("reused", "afresh")), atol=0, rtol=0)


def test_the_kl_is_that_of_the_checkpoint_that_convert_starts_from(source, corpus, calibrations):
    result = sweep(SweepSettings(model=source, cache=0.5, calibration=corpus, round_first=[]))
    latent = next(row for row in result.candidates if row.kind == "latent")
    out = shaped(source, "out", cache=0.5, calibration=corpus)
    found = json.loads((out / "uptrain.json").read_text())["stages"][0]["results"]["held_out_kl"]["closed form"]
    assert latent.scores.kl == pytest.approx(found, rel=1e-3)


def test_each_text_is_scored_with_its_own_frequencies_and_within_the_sources_window(
    corpus, calibrations, tmp_path, monkeypatch
):
    furthest = []

    class Noted(probes.Predictions):
        @classmethod
        def of(cls, model, batch, dtype):
            furthest.append(int(batch.positions.max()))
            return super().of(model, batch, dtype)

    monkeypatch.setattr(probes, "Predictions", Noted)
    rope = {"rope_theta": 100.0} | tiny.SCALED_ROPE["longrope"]
    model = tiny.model("mistral", max_position_embeddings=4096, sliding_window=256, rope_parameters=rope)
    source = tiny.save(model, tmp_path / "source")
    sweep(SweepSettings(model=source, cache=0.5, calibration=corpus, context="4k", round_first=[]))
    assert min(furthest) < 64 and 128 < max(furthest) < 256


def test_what_cannot_be_swept_or_served_is_refused_before_any_work(source, corpus, calibrations, tmp_path, capsys):
    assert main(["sweep", str(tiny.save(tiny.t5(), tmp_path / "t5"))]) == 1
    assert "decoders only" in capsys.readouterr().err
    definition = json.loads((source / "tokenizer.json").read_text())
    definition["pre_tokenizer"]["add_prefix_space"] = True
    (source / "tokenizer.json").write_text(json.dumps(definition))
    for command in ("sweep", "convert"):
        assert (
            main([command, str(source), "--cache", "50%", "--server", "llama.cpp", "--calibration", str(corpus)]) == 1
        )
        assert "would give the model other tokens" in capsys.readouterr().err and not calibrations


def test_a_context_brings_windows_in(corpus, calibrations, tmp_path):
    source = tiny.save(tiny.model(max_position_embeddings=4096), tmp_path / "source")
    result = sweep(SweepSettings(model=source, cache="60%", calibration=corpus, context="4k"))
    windowed = next(row for row in result.candidates if row.kind == "windowed")
    assert windowed.cache == (512 + 4096) / 8192 and windowed.scores.kl > 1e-3
    assert "--context 4096" in result.commands[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--cache 1%", "No shape"),
        ("--cache 25", "less than or equal to 1"),
        ("--round-first q4_0", "blocks of 32"),
        ("--out source", "already exists"),
    ],
)
def test_a_mistake_is_refused_before_any_work(flags, cause, source, corpus, calibrations, capsys):
    assert main(["sweep", str(source), "--calibration", str(corpus), *flags.split()]) == 1
    assert cause in capsys.readouterr().err and not calibrations
