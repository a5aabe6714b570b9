"""What to estimate, for `estimand=`. A name such as `"ate"` stands for the object with its defaults."""

from typing import Literal

from dmlframe.estimands.ate import ATE as ATE
from dmlframe.estimands.att import ATT as ATT
from dmlframe.estimands.base import Estimand as Estimand
from dmlframe.estimands.coef import Coef as Coef
from dmlframe.estimands.did import DiD as DiD
from dmlframe.estimands.dose_response import DoseResponse as DoseResponse
from dmlframe.estimands.late import LATE as LATE
from dmlframe.estimands.log_odds import LogOdds as LogOdds
from dmlframe.estimands.mean import Mean as Mean
from dmlframe.estimands.qte import QTE as QTE
from dmlframe.estimands.rd import RD as RD
from dmlframe.estimands.slope import Slope as Slope

# The registry: each is the `name` of a class above.
EstimandName = Literal["coef", "ate", "att", "late", "mean", "qte", "dose_response", "slope", "log_odds"]
