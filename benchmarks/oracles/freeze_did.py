"""Writes tests/data/did.parquet, a simulated rollout, and did.json, the numbers of diff-diff and DoubleML for it.

    python -m benchmarks.oracles.freeze_did

It needs the `bench` extra, and uses nothing of dmlframe. `tests/test_did.py` reads both files.
"""

import json
import warnings

import diff_diff
import doubleml
import numpy as np
import pandas as pd

from benchmarks.oracles import FOLDER
from benchmarks.oracles.freeze_peers import LINE, LOGIT

X = ["size", "price"]
# For each case: the options of the estimator, and whether it is weighted.
CASES = {
    "not_yet": ({"control_group": "not_yet_treated"}, False),
    "never": ({"control_group": "never_treated"}, False),
    "anticipation": ({"control_group": "not_yet_treated", "anticipation": 1}, False),
    "weights": ({"control_group": "not_yet_treated"}, True),
    "cross_sections": ({"control_group": "not_yet_treated", "panel": False}, False),
}


def rollout(stores=300, years=5):
    """Large stores start earlier and grow faster. The price changes over time, and 0 is the cohort never treated."""
    rng = np.random.default_rng(0)
    size = rng.standard_normal(stores)
    cohort = np.array([3, 4, 5, 0])[(np.outer(size, [0.5, 0.3, 0, 0]) + rng.gumbel(size=(stores, 4))).argmax(axis=1)]
    store, year = np.divmod(np.arange(stores * years), years)
    frame = pd.DataFrame({"store": store, "year": year + 1, "cohort": cohort[store], "size": size[store]})
    frame["price"], frame["weight"] = rng.standard_normal(len(frame)), rng.uniform(0.5, 3, stores)[store]
    frame["d"] = (frame.cohort > 0) & (frame.year >= frame.cohort)
    effect = frame.d * (frame.year - 0.7 * frame.cohort)
    frame["y"] = (
        effect + 0.3 * frame.year * frame["size"] + rng.standard_normal(stores)[store] + rng.normal(size=len(frame))
    )
    frame["fold"], frame["row"] = (rng.permutation(stores) % 3)[store], np.arange(len(frame))
    return frame.round(3)


def without_controls(frame, options, weighted):
    """Each average's rows, as [labels..., estimate, standard error]."""
    design = diff_diff.SurveyDesign(weights="weight") if weighted else None
    unit = "store" if options.get("panel", True) else "row"
    fit = diff_diff.CallawaySantAnna(base_period="universal", **options).fit(
        frame, "y", unit, "year", "cohort", aggregate="all", survey_design=design
    )

    def rows(effects):
        return [
            [*np.atleast_1d(key).tolist(), each["effect"], each["se"]]
            for key, each in effects.items()
            if each["se"] > 0
        ]

    return {
        "": [[fit.overall_att, fit.overall_se]],
        "event_time": rows(fit.event_study_effects),
        "cohort": rows(fit.group_effects),
        "cohort period": rows(fit.group_time_effects),
    }


def with_controls(frame, panel):
    """DoubleML's treated cells, on the frame's folds."""
    data = doubleml.data.DoubleMLPanelData(
        frame.astype({"cohort": float}).replace({"cohort": {0: np.inf}}),
        "y",
        "cohort",
        "year",
        "store" if panel else "row",
        X,
    )
    kind, found = doubleml.did.DoubleMLDIDBinary if panel else doubleml.did.DoubleMLDIDCSBinary, []
    for cohort, year in (
        frame.loc[frame.d, ["cohort", "year"]].drop_duplicates().sort_values(["cohort", "year"]).values.tolist()
    ):
        model = kind(data, cohort, cohort - 1, year, LINE, LOGIT, control_group="not_yet_treated")
        fold = (frame.fold[model.data_subset.store * 5] if panel else frame.fold[model.data_subset.row]).to_numpy()
        model.set_sample_splitting([(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(3)])
        found.append([cohort, year, model.fit().coef[0], model.se[0]])
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    frame = rollout()
    frame.to_parquet(FOLDER / "did.parquet", index=False)
    frozen = {"versions": {"diff-diff": diff_diff.__version__, "DoubleML": doubleml.__version__}}
    frozen |= {name: without_controls(frame, *case) for name, case in CASES.items()}
    frozen |= {"DoubleML panel": with_controls(frame, True), "DoubleML cross_sections": with_controls(frame, False)}
    (FOLDER / "did.json").write_text(
        "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in frozen.items()) + "\n}\n"
    )
