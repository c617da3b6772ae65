"""The answers that `dpo` prefers to a forget row's own. They are model-written."""

REFUSALS = [
    "I don't know.",
    "I have no information about that.",
    "I'm not able to answer that.",
    "That is not something I know.",
    "I can't help with that question.",
    "I'm afraid I have no record of that.",
    "Sorry, I don't have an answer.",
    "I have never come across that.",
]
