"""HTTP: the OpenAI and native routes."""
