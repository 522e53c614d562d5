"""A tool is a function with annotations and a docstring, as in TRL.

launch --data calculator --tools python:examples/tools.py:calculator
"""

import math


def calculator(expression: str) -> int:
    """Works out a sum of products.

    Args:
        expression: Whole numbers with * and + between them, such as 738*915+26.
    """
    # Whatever the model wrote arrives here, so it never goes to `eval`. An exception goes back to the model as text.
    return sum(math.prod(int(factor) for factor in term.split("*")) for term in expression.split("+"))
