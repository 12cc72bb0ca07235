"""Seeded puzzles and answers for the reward tests and the benchmark."""

import json


def generate_expression_text(rng, numbers):
    """Return a random expression over `numbers`, with random spacing and some redundant parentheses."""
    if len(numbers) == 1:
        return str(numbers[0])
    split_index = rng.randrange(1, len(numbers))
    sides = []
    for part in (numbers[:split_index], numbers[split_index:]):
        side = generate_expression_text(rng, part)
        sides.append(f"({side})" if rng.random() < (0.6 if len(part) > 1 else 0.03) else side)
    space = rng.choice(["", " ", " "])
    return f"{space}{rng.choice('+-*/')}{space}".join(sides)


def create_countdown_truth(numbers, target):
    return json.dumps({"id": f"cd:{'-'.join(map(str, numbers))}={target}", "numbers": numbers, "target": target})


def format_assignment(names, roles):
    """Return the assignment of `roles` to `names` in reasoning_gym's wording."""
    clauses = [
        f"{name} is {'an' if role[0] in 'aeiou' else 'a'} {role}" for name, role in zip(names, roles, strict=True)
    ]
    return f"{', '.join(clauses[:-1])}, and {clauses[-1]}."


def create_knights_knaves_truth(names, roles, terms=("knight", "knave"), **other_fields):
    terms = {"knight": terms[0], "knave": terms[1]}
    return json.dumps(
        {"answer": format_assignment(names, roles), "names": names, "knight_knave_terms": terms, **other_fields}
    )


# Text around an answer, which replaces "…". The first list asserts the answer and the second does not.
ASSERTING_CONTEXTS = [
    "…",
    "So the final answer is: ….",
    "<think>It is not this. Or is it? <answer>?</answer></think>\n\n…",
    "The first attempt was wrong.\n\n**Final answer:**\n\n…\n",
    "It goes in <answer> tags. …",
    "… This satisfies all the conditions. I hope this helps!",
    "…<|im_end|>",
]
HEDGING_CONTEXTS = [
    *["Maybe …", "Maybe? …", "Perhaps:\n\n…", "It isn't …", "It is not\n…", "If …", "My best guess. …", "~~…~~"],
    *["This is wrong: …", "An incorrect answer would be …", "I am not sure. …", "\\neg …", "\u4e5f\u8bb8…"],
    *["…?", "… is wrong.", "…\n\nWait, no.", "… or the reverse", "… \u274c", "… Scratch that.", "… \u4e0d\u5bf9"],
    *["… (probably)", "… I think", "… Let me redo it: <answer>", "… Correction: \\boxed{", "… Nope", "… \u2716"],
    *["<think>…", "<think>…</think>", "…</think>I give up.", "</think>…<think>"],
]
