"""An environment keeps state through an episode, and may give its reward.

launch --data calculator --env python:examples/environment.py:Desk
"""

from tools import calculator


class Desk:
    def reset(self, answer: str, **row: object) -> None:
        """Gets the row's columns. Any text that it returns is added to the prompt."""
        self.answer, self.display, self.uses = int(answer), 0, 0

    def calculator(self, expression: str) -> int:
        """Works out a sum of products, and leaves the result on the display.

        Args:
            expression: Whole numbers with * and + between them, such as 738*915+26.
        """
        self.uses += 1
        self.display = calculator(expression)
        return self.display

    def get_reward(self) -> float:
        return (self.display == self.answer) - 0.1 * self.uses
