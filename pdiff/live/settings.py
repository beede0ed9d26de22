"""What can be tuned in a watch."""

from pydantic import FilePath, PositiveFloat

from pdiff.core.component import Options


class WatchSettings(Options):
    """Times are in seconds."""

    max_lag: PositiveFloat = 2.0
    """A live frame that has waited this long to be scored is dropped."""
    lost_after: PositiveFloat = 5.0
    """A stream that is silent for this long is lost. One that closes is lost at once."""
    frozen_after: PositiveFloat = 10.0
    """A camera that shows no new picture for this long is frozen."""
    covered_after: PositiveFloat = 2.0
    """A camera that shows almost no detail for this long is covered."""
    longest_retry: PositiveFloat = 10.0
    """The wait before reconnecting starts at half a second, and doubles up to this."""
    sink_timeout: PositiveFloat = 60.0
    """Once the sources have ended, a sink that takes no notice for this long is given up."""
    trust: FilePath | None = None
    """A PEM file of cameras' own certificates, or of the authorities that signed them."""
