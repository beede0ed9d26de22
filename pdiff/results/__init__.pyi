from .events import Event as Event
from .events import read_events as read_events
from .events import write_events as write_events
from .regions import RegionsWriter as RegionsWriter
from .regions import read_regions as read_regions
from .scores import ScoresWriter as ScoresWriter
from .scores import VideoScores as VideoScores
from .scores import read_scores as read_scores
