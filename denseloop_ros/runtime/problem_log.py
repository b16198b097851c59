"""Logs each problem once, although the figures in its description change."""

import logging
import re
from collections.abc import Iterable

logger = logging.getLogger(__name__)

_NUMBER = re.compile(r"(?<![\w/])-?\d[\d.]*")


class ProblemLog:
    def __init__(self) -> None:
        self.problems: list[str] = []  # The current ones.
        self._logged_templates: set[str] = set()

    def set_problems(self, problems: Iterable[str]) -> None:
        self.problems = list(problems)
        for problem in self.problems:
            if (template := _NUMBER.sub("", problem)) not in self._logged_templates:
                self._logged_templates.add(template)
                logger.warning("%s.", problem)
