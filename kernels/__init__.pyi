# No module may share a name with an export: importing it would replace the export.
from .gaps.find import Bubbles as Bubbles
from .gaps.find import bubbles as bubbles
from .quantiles.moments import Moments as Moments
from .quantiles.moments import rolling_moments as rolling_moments
from .quantiles.rolling import rolling_quantiles as rolling_quantiles
from .spread.skew_of_rows import Skew as Skew
from .spread.skew_of_rows import skew as skew
