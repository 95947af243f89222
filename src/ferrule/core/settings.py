"""Every setting of a server. A field's name is its flag, with underscores for dashes."""

from typing import Literal

from msgspec import Struct


class Settings(Struct, frozen=True, kw_only=True):
    # The model
    model_path: str
    tokenizer_path: str | None = None
    served_model_name: str | None = None
    revision: str | None = None
    download_dir: str | None = None
    load_format: Literal["auto", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    context_length: int | None = None
    json_model_override_args: str = "{}"
    skip_tokenizer_init: bool = False

    # Memory and scheduling
    cpu_threads: int | None = None
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    max_queued_requests: int = 8192
    chunked_prefill_size: int | None = None  # -1: as large as --max-prefill-tokens
    max_prefill_tokens: int = 16384
    schedule_policy: Literal["lpm", "fcfs"] = "lpm"
    schedule_low_priority_values_first: bool = False
    disable_radix_cache: bool = False
    disable_overlap_schedule: bool = False
    random_seed: int | None = None
    watchdog_timeout: float = 300.0

    # Requests
    chat_template: str | None = None
    default_chat_template_kwargs: str = "{}"
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    sampling_defaults: Literal["model", "openai"] = "model"
    allow_auto_truncate: bool = False
    incremental_streaming_output: bool = False
    stream_interval: int = 1

    # HTTP
    host: str = "127.0.0.1"
    port: int = 30000
    api_key: str | None = None
    admin_api_key: str | None = None
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    allowed_origins: tuple[str, ...] = ()
    skip_server_warmup: bool = False

    # Logs
    log_level: str = "info"
    log_level_http: str | None = None
    log_requests: bool = False
    decode_log_interval: int = 40
