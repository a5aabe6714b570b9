"""What to estimate, for `estimand=`. A name such as `"ate"` stands for the object with its defaults."""

from typing import Literal

from dmlframe.estimands.ate import ATE as ATE
from dmlframe.estimands.att import ATT as ATT
from dmlframe.estimands.base import Estimand as Estimand
from dmlframe.estimands.coef import Coef as Coef
from dmlframe.estimands.did import DiD as DiD
from dmlframe.estimands.late import LATE as LATE
from dmlframe.estimands.mean import Mean as Mean
from dmlframe.estimands.rd import RD as RD

EstimandName = Literal["coef", "ate", "att", "late", "mean"]  # the registry: each is the `name` of a class above
