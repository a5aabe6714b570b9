"""The random-design benchmark's truths are right, and its studies resume and count refusals."""

import numpy as np
import polars as pl

from benchmarks import simulation
from benchmarks.statistics import random_designs
from dmlframe import DMLError


def oracle_errors(drawn):
    """For each arm, the error in standard errors of the estimate that knows the true nuisance functions."""
    frame, chances, means = drawn.frame, drawn.treatment_mean, drawn.outcome_mean
    y, d = frame["y"].to_numpy(), frame["d"].to_physical().to_numpy()
    weights = frame["weights"].to_numpy() if "weights" in frame else 1
    cluster = frame["cluster"].to_numpy() if "cluster" in frame else np.arange(len(y))
    for arm, truth in enumerate(drawn.truths.values(), 1):
        if chances.ndim == 1:
            score = (d - chances) * (y - means - truth * (d - chances))
        else:
            p, q, treated, untreated = chances[arm], chances[0], d == arm, d == 0
            if drawn.options["estimand"] == "ate":
                score = means[arm] - means[0] + treated * (y - means[arm]) / p - untreated * (y - means[0]) / q - truth
            elif drawn.options["estimand"] == "att":
                score = treated * (y - means[0] - truth) - untreated * p / q * (y - means[0])
            else:
                left = (treated | untreated) * (treated - p / (p + q))
                score = left * (y - (p * means[arm] + q * means[0]) / (p + q) - truth * left)
        sums = np.bincount(cluster, weights * score)
        yield sums.sum() / np.sqrt(sums @ sums)


def test_an_oracle_is_centred_on_the_truth(monkeypatch):
    monkeypatch.setattr(random_designs, "SIZES", {"large": (4000, 6000, 1)})
    # Even an oracle's sandwich is too small in an arm that happens to have no events.
    monkeypatch.setattr(random_designs, "FEWEST_IN_ARM", 200)
    monkeypatch.setattr(random_designs, "FEWEST_EVENTS", 150)
    errors = []
    for drawn in map(random_designs.design, range(100)):
        assert (drawn.factors["effect"] == "none") == (set(drawn.truths.values()) == {0})
        errors += oracle_errors(drawn)
    assert abs(np.mean(errors)) < 0.3
    assert 0.8 < np.std(errors) < 1.2


def test_a_seed_rebuilds_its_design():
    design = random_designs.design
    for seed in range(8):
        first, again = design(seed), design(seed)
        assert first.frame.equals(again.frame)
        assert first.truths == again.truths


def test_a_study_resumes_and_counts_its_refusals(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(simulation, "STORE", tmp_path)

    def one(rng):
        calls.append(rng)
        if len(calls) == 2:
            raise DMLError("Too few rows.")
        thin = {"method": "thin", "error": 9.0, "covers": None, "refused": "No interval."}
        return [{"method": "sound", "error": 1.0, "covers": True}, thin]

    simulation.draws("study", 3, one)
    with (tmp_path / "study.jsonl").open("a") as file:
        file.write('[3, [{"meth')
    simulation.draws("study", 4, one)
    found = simulation.draws("study", 4, one)
    assert len(calls) == 4
    table = simulation.summary(found, "method").fill_nan(None)
    assert table.select("method", "bias", "draws", "refused").rows() == [("sound", 1, 3, 1), ("thin", None, 0, 4)]
    assert simulation.summary(pl.DataFrame({"refused": ["a", "b"]}), "method")["refused"].to_list() == [2]


def test_the_version_follows_the_sources(tmp_path):
    version, source = simulation.version, tmp_path / "code.py"
    source.write_text("a = 1")
    before = version(tmp_path)
    source.write_text("a = 2")
    assert version(tmp_path) != before
