"""The types that pass between the front end, the scheduler and the executors."""
