"""One file a task. `optimizer.metrics.task` says what a task is, and all that one needs can be imported from here."""

from optimizer.metrics.limits import Ceiling, ErrorRate, Floor, Limit
from optimizer.metrics.measures import Averaged, Counted, Measure, Pooled, Ratio
from optimizer.metrics.task import Certainty, Clues, Sample, Score, Tally, Task, View
from optimizer.metrics.tolerances import Tolerance

__all__ = [
    "Averaged",
    "Ceiling",
    "Certainty",
    "Clues",
    "Counted",
    "ErrorRate",
    "Floor",
    "Limit",
    "Measure",
    "Pooled",
    "Ratio",
    "Sample",
    "Score",
    "Tally",
    "Task",
    "Tolerance",
    "View",
]
