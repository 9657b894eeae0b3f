"""Several tokens for one pass over the weights: a draft proposes them, and the target keeps those that it would choose.

`draft.py` has what a draft must do, `accept.py` the one rule, and `rounds.py` the loop's turn that joins them. The
kinds of draft are in `kinds/`.
"""
