"""Sets up the logger "ferrule" in SGLang's format. The root logger belongs to the application."""

import logging

from ferrule.config.settings import Settings


def configure(settings: Settings) -> logging.Logger:
    """Sends our log to stderr. Each process calls this; a second call replaces the first."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.name = "ferrule"
    logger = logging.getLogger("ferrule")
    logger.handlers = [*(h for h in logger.handlers if h.name != handler.name), handler]
    logger.setLevel(settings.log_level.upper())
    logger.propagate = False
    return logger
