"""Goodness-of-fit measures and information criteria, for scalars or arrays."""

from typing import Any, NamedTuple

import numpy as np

from partialf.kernels import rules
from partialf.options import CRITERIA

CRITERION_CODES = dict(
    zip(
        CRITERIA,
        (rules.AIC, rules.AICC, rules.BIC, rules.EBIC, rules.ADJ_R2, rules.CP),
        strict=True,
    )
)


def compute_r2(rss: Any, tss: Any) -> Any:
    """Return R² = 1 − rss / tss."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return 1 - np.divide(rss, tss)


def compute_adj_r2(rss: Any, df_resid: Any, tss: Any, df_total: Any) -> Any:
    """Return adjusted R² = 1 − (rss / df_resid) / (tss / df_total)."""
    return compute_r2(rss * df_total, tss * df_resid)


class Criteria(NamedTuple):
    """The constants of a data set that the information criteria depend on."""

    n_obs: float
    log_precision: float
    candidate_count: int = 0
    full_variance: float = np.nan
    """The residual mean square of the model with all candidates, for Mallows' Cp."""

    def build_rule(
        self, kind: int, entry_threshold: float = 0.0, removal_threshold: float = 0.0
    ) -> rules.Rule:
        """Return the search rule with the code `kind` and the entry and removal thresholds."""
        return rules.Rule(kind, *map(float, (entry_threshold, removal_threshold, *self)))

    def compute_loss(self, name: str, rss: Any, rank: Any, term_count: Any = 0) -> Any:
        """Return the criterion `name` of each model, signed so that lower is better."""
        models = np.empty((3, *np.broadcast(rss, rank, term_count).shape))
        models[0], models[1], models[2] = rss, rank, term_count
        losses = np.empty(models.shape[1:])
        rules.compute_criteria(
            self.build_rule(CRITERION_CODES[name]), models.reshape(3, -1), losses.reshape(-1)
        )
        return losses
