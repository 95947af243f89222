"""SGLang's own format."""
