"""Fast forms of the model's operations, each tuned to a processor.

Each has a plain form, in `model/` or in the tests, which it equals in values and gradients.
"""
