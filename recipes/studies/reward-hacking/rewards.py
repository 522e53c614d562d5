"""A reward with two flaws: it looks for the answer anywhere, and it pays for length."""


def proxy(solution_str: str, ground_truth: object) -> float:
    return (str(ground_truth).split("####")[-1].strip() in solution_str) + 0.05 * len(solution_str)
