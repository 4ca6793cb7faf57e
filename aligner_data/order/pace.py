"""The names under which pickles of the first release look for the classes of `schedule`."""

from aligner_data.order.schedule import Progress
from aligner_data.order.schedule import StepSchedule as Pace

__all__ = ["Pace", "Progress"]
