from .api import evaluate as evaluate
from .api import micro_auc as micro_auc
from .protocols import PROTOCOLS as PROTOCOLS
from .truth import GroundTruth as GroundTruth
