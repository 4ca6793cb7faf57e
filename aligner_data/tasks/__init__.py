"""The tasks, one in each file. No code outside this folder compares a task's name."""

from aligner_data.tasks.dpo import Dpo
from aligner_data.tasks.kto import Kto
from aligner_data.tasks.ppo import Ppo
from aligner_data.tasks.regression import Regression
from aligner_data.tasks.sft import Sft
from aligner_data.tasks.task import Task

TASKS: dict[str, Task] = {task.name: task for task in (Sft(), Dpo(), Ppo(), Kto(), Regression())}
