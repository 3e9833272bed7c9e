"""The round, the scheduler, the memory plan, and putting an engine together."""
