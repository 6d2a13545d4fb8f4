"""Measure out-of-sample R² on public data sets, and write the table in docs/resampling.md."""

import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LassoCV
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.data import load_dataset
from benchmarks.markdown import format_table, replace_sections
from partialf.sklearn import AveragedRegressor, StepwiseRegressor

DATASETS = ["riboflavin", "gasoline", "wheat 1", "wheat 2", "wheat 3", "wheat 4", "Hitters", "Ames"]


def compute_cross_validated_r2(model, X, y):
    folds = KFold(5, shuffle=True, random_state=0)
    return r2_score(y, cross_val_predict(model, X, y, cv=folds))


def compute_lasso_r2(X, y):
    model = make_pipeline(StandardScaler(), LassoCV())
    with warnings.catch_warnings(action="ignore"):
        return compute_cross_validated_r2(model, pd.get_dummies(X, dtype=float), y)


def write_prediction_table():
    models = [StepwiseRegressor(), StepwiseRegressor(criterion="cv", rng=0), AveragedRegressor()]
    scores = {}
    for dataset in DATASETS:
        X, y = load_dataset(dataset)
        scores[dataset] = [compute_cross_validated_r2(model, X, y) for model in models]
        scores[dataset].append(compute_lasso_r2(X, y))
    scores["mean"] = np.mean(list(scores.values()), axis=0)
    rows = ([name, *(f"{r2:.3f}" for r2 in values)] for name, values in scores.items())
    table = format_table(
        'data | default `stepwise` | `criterion="cv"` | averaged | `LassoCV`', rows
    )
    print(table)
    replace_sections("docs/resampling.md", {"predictions": table})


if __name__ == "__main__":
    write_prediction_table()
