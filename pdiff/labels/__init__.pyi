from .annotations import FrameMask as FrameMask
from .annotations import Intervals as Intervals
from .annotations import Timeline as Timeline
from .formats import read_annotation as read_annotation
from .formats import read_labels as read_labels
from .matching import Labels as Labels
from .matching import NamedLabels as NamedLabels
