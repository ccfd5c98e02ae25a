"""Reading and cleaning users' text."""
