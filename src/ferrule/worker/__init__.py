"""The engine process, which joins the scheduler to an executor."""
