"""What a learner might type into each notebook: wrong answers to its exercise, and other values."""

# By the notebook's number. Each is an expression, which may use the notebook's names.
WRONG_ANSWERS = {
    1: [
        "lambda ids: ''.join(tokens[i] for i in ids)",
        "lambda ids: ''.join(tokenizer.piece(i).decode(errors='replace') for i in ids)",  # splits characters
    ],
    2: [
        "rope",
        "lambda x, positions: solution(x, range(x.shape[-2]))",
        "lambda x, positions: solution(x, -np.array(positions))",
    ],
    3: [
        "lambda users, context: users * bandwidth / weight_bytes",
        "lambda users, context: users * solution(1, context)",  # as if caches were shared too
        "lambda users, context: solution(users, context) / users",
    ],
    4: [
        "lambda blocks: np.abs(blocks).max(axis=1, keepdims=True) / 7",
        "lambda blocks: packed.blocks['d'].reshape(-1, 1)",  # no better than Q4_0's own
    ],
    5: ["block_in_bytes"],
    6: [
        "lambda tokens, logits: logits",
        "lambda tokens, logits: np.where([b'e' in piece for piece in pieces], -np.inf, logits)",  # allows E
        "lambda tokens, logits: np.where([piece == b' a' for piece in pieces], logits, -np.inf)",
        "lambda tokens, logits: np.where([b'e' in piece.lower() for piece in pieces], 0, logits)",
    ],
    7: [
        "lambda tensor, heads: None",
        "lambda tensor, heads: tensor.values",
        "lambda tensor, heads: solution(tensor, ~heads)",
        "lambda tensor, heads: tensor.values * ~heads[tensor.layer].any()",
    ],
    8: ["Hasty", "HalfSolution", "Backend"],
    9: [
        "lambda *sizes: 0",
        "lambda *sizes: solution(*sizes) + bool(solution(*sizes))",
        "lambda gigabytes, *bits: solution(min(gigabytes, 8), *bits)",
    ],
    10: ["DenseBackend", "Backend"],
    11: [
        "lambda prompts: sum(solution([prompt]) for prompt in prompts)",
        "lambda prompts: len({tuple(p[i : i + 64]) for p in prompts for i in range(0, len(p), 64)})",
    ],
    12: [
        "lambda q, k, v, *ring: v",
        "lambda q, k, v, t, *ring: (solution(q, k, v, t, *ring), attend(q, *ring, True))[1]",  # no mask
        "lambda q, k, v, t, keys, values: solution(q, k, v, t, keys[:4], values[:4])",
    ],
    13: [
        "lambda width, height: 64 * (np.ceil(width / 512) * np.ceil(height / 512) + 1)",  # does not scale it
        "lambda width, height: solution(width, height) - 64",  # no overview
        "lambda width, height: 64 * (4 * np.ceil(4 * height / width) + 1)",  # only for wide pictures
    ],
    14: [
        "lambda w, q, hessian: 1",
        "lambda w, q, hessian: (q @ w) / (q @ q)",  # fits the weights
        "lambda w, q, hessian: solution(w, q, np.diag(hessian.diagonal()))",
        "lambda w, q, hessian: 1 / solution(q, w, hessian)",
    ],
}

# Text in a cell, and what it is changed to. That cell and all later ones must then run.
CHANGES = {
    2: ("The capital of France is", "Of all the cities that I have seen in France, the finest is"),
    6: ("My favourite animal is the", "Once upon a"),
    7: ("One purple walrus sang badly, and then that purple walrus sang", "Red fox, red fox"),
    11: ("[2, 7, 2, 5, 3]", "[6, 1, 1, 4, 2, 2]"),
    12: ("T = 12", "T = 20"),
    13: ("GARDEN", "PLANET"),
    14: ("CORRELATION = 0.9", "CORRELATION = -0.5"),
}
