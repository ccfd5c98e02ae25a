"""The paper's tables and figures, and planning a run."""
