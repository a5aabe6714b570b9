"""Learners, for `learner=` or for use alone as scikit-learn estimators."""

from dmlframe.learners.auto import Auto
from dmlframe.learners.base import Learner
from dmlframe.learners.boosting import Boosting
from dmlframe.learners.causal_forest import CausalForest
from dmlframe.learners.forest import Forest, Tree
from dmlframe.learners.names import NAMED
from dmlframe.learners.neural import NeuralNet
from dmlframe.learners.penalised import OLS, AdaptiveLasso, ElasticNet, Lasso, Linear, PostLasso, Ridge
from dmlframe.learners.plugin import PluginLasso
from dmlframe.learners.spline import SplineLasso
from dmlframe.learners.stack import Best, Stack
from dmlframe.learners.theoretical import Dantzig, SqrtLasso

_LINEAR = (Linear, OLS, Lasso, PluginLasso, PostLasso, Ridge, ElasticNet, AdaptiveLasso, SqrtLasso, Dantzig)
NAMED.update({each.name: each for each in (Auto, *_LINEAR, SplineLasso, Tree, Forest, Boosting, NeuralNet)})

__all__ = [
    "OLS",
    "AdaptiveLasso",
    "Auto",
    "Best",
    "Boosting",
    "CausalForest",
    "Dantzig",
    "ElasticNet",
    "Forest",
    "Lasso",
    "Learner",
    "Linear",
    "NeuralNet",
    "PluginLasso",
    "PostLasso",
    "Ridge",
    "SplineLasso",
    "SqrtLasso",
    "Stack",
    "Tree",
]
