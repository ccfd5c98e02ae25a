"""Commands about runs: their cost, their devices, their results and the paper's Table 3."""
