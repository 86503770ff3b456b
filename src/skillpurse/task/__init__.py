"""The public Python API, for trusted host code."""

from skillpurse.task.handle import Task
from skillpurse.task.operation import Operation
from skillpurse.task.run import Run

__all__ = ["Operation", "Run", "Task"]
