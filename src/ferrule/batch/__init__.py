"""Jobs in OpenAI's batch format: one runner, for `ferrule run-batch` and for /v1/batches."""
