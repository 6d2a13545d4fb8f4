"""The table of the steps of a search, and the measures of the models on its path."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partialf.inference.criteria import Criteria, compute_adj_r2, compute_r2
from partialf.inference.distribution import compute_calibrated_pvalue
from partialf.inference.sandwich import Sandwich
from partialf.results.anova import compute_test_columns
from partialf.results.table import POST_SELECTION_NOTE, Table, to_object_array


class ModelScorer(NamedTuple):
    """The constants from which the goodness-of-fit measures of a model are computed.

    Each total sum of squares is a scalar, or has one value per scored model.
    """

    criteria: Criteria
    criterion: str | None
    """The criterion of the search, if it has one."""
    tss_about_zero: Any
    tss_about_mean: Any

    def compute_measures(self, models: Any, criterion_names: list[str]) -> dict[str, Any]:
        """Return the columns `rss`, `r2`, `adj_r2`, `criterion_names` and `criterion`.

        `models` has shape (4, models), with rows for RSS, rank, term count and `has_constant`.
        """
        rss, rank, term_count, has_constant = np.array(models, np.float64).reshape(4, -1)
        n_obs = self.criteria.n_obs
        tss = np.where(has_constant, self.tss_about_mean, self.tss_about_zero)
        columns = {
            "rss": rss,
            "r2": compute_r2(rss, tss),
            "adj_r2": compute_adj_r2(rss, n_obs - rank, tss, n_obs - has_constant),
        }
        for name in (*criterion_names, self.criterion):
            if name and name not in columns:
                columns[name] = self.criteria.compute_loss(name, rss, rank, term_count)
        return columns


def build_step_table(
    steps: NDArray[Any],
    labels: Sequence[Hashable],
    variant_columns: dict[str, Any],
    scorer: ModelScorer,
    sandwich: Sandwich | None,
    is_calibrated: bool,
) -> Table:
    """Return `Selection.steps` for the records `steps`, whose terms are indices into `labels`.

    `variant_columns` have one value per step. With a `sandwich`, the tests are robust Wald tests.
    """
    resulting_models = (
        steps["rss_after"],
        steps["rank_after"],
        steps["model_size"] - ~steps["is_addition"],
        steps["has_constant"],
    )
    df_num = steps["df_num"]
    df_resid = steps["df_resid"]
    if sandwich:
        df_resid = np.full(len(steps), sandwich.get_df(df_resid))
        wald_statistics = steps["robust_f_statistic"] * df_num
        tests = compute_test_columns(wald_statistics, df_num, df_resid, df_resid)
    else:
        tests = compute_test_columns(steps["rss_change"], df_num, steps["rss"], df_resid)
    columns = {
        "action": np.where(steps["is_addition"], "add", "drop"),
        "term": to_object_array([labels[term] for term in steps["term"].tolist()]),
        **variant_columns,
        "df_num": df_num.copy(),
        "df_resid": df_resid.astype(type(scorer.criteria.n_obs)),
        **tests,
        **scorer.compute_measures(resulting_models, ["aic", "bic"]),
    }
    if is_calibrated:
        columns["calibrated_pvalue"] = compute_calibrated_pvalue(
            tests["pvalue"], tests["f"], steps["max_f_statistic"], df_num, df_resid
        )
    return Table(columns, POST_SELECTION_NOTE)
