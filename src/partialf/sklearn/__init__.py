"""scikit-learn estimators for screening and selection. They require the ``sklearn`` extra."""

from partialf.extras import import_optional

import_optional("sklearn", "sklearn")

from partialf.sklearn.regressors import AveragedRegressor, StepwiseRegressor  # noqa: E402
from partialf.sklearn.selectors import ScreenSelector, StepwiseSelector  # noqa: E402

__all__ = ["AveragedRegressor", "ScreenSelector", "StepwiseRegressor", "StepwiseSelector"]
