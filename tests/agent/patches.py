"""Replies for the `root` fixture's incumbent, which sleeps."""

from tests.candidates import SLEEP


def patch(idea, old, new):
    return f"Idea: {idea}\n\n<<<<<<< SEARCH\n{old}=======\n{new}>>>>>>> REPLACE\n"


class Scripted:
    """A proposer of the user's own."""

    def __init__(self, *replies):
        self.replies, self.prompts = list(replies), []

    def propose(self, context):
        self.prompts.append(context.prompt())
        return self.replies.pop(0) if self.replies else None


RIGHT = patch("stop sleeping", SLEEP, "")
WRONG = patch("negate the loss", "    return loss, grads\n", "    return -loss, grads\n")
FILE = "targets/cpu/optimized_models/stack_rank0.py"
