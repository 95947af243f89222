"""Accounts for every field of a request: its type has it, it changes nothing, or it is refused."""

from difflib import get_close_matches
from functools import cache
from typing import Any

from msgspec import Struct, structs

from ferrule.utils.errors import BadRequest

# Fields that no answer depends on, at any depth.
INERT = frozenset(
    [
        # For a provider's billing, storage and logs.
        *("user", "metadata", "safety_identifier", "service_tier", "store", "include_obfuscation"),
        *("log_metrics", "no_logs", "custom_labels", "conversation_id", "routing_key"),
        # Hints for a cache. Ours keeps every prefix.
        *("cache_control", "cache_prompt", "prompt_cache_retention", "keep_alive"),
        # What clients copy from a reply into the next request.
        *("id", "index", "status", "annotations", "parsed", "parsed_arguments"),
        *("provider_specific_fields", "reasoning_details", "extra_content"),
    ]
)

# Options of OpenAI, SGLang and vLLM that would change the answer. Each maps to the value that
# asks for nothing, which is accepted, as are null, false and an empty value.
UNSUPPORTED: dict[str, object] = {
    "best_of": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "modalities": ["text"],
    "function_call": "none",
    "verbosity": "medium",
    **dict.fromkeys(("functions", "suffix", "prediction", "web_search_options", "prefix", "echo")),
    **dict.fromkeys(("audio", "audio_data", "image_data", "video_data", "input_embeds")),
    **dict.fromkeys(("lora_path", "lora_id", "session_params")),
    **dict.fromkeys(("custom_params", "custom_logit_processor", "chat_template", "background")),
    **dict.fromkeys(("return_hidden_states", "return_routed_experts", "prompt_logprobs")),
    **dict.fromkeys(("return_bytes", "return_entropy", "return_token_strs")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("structured_outputs", "allowed_token_ids", "bad_words")),
    **dict.fromkeys(("use_beam_search", "truncate_prompt_tokens")),
}

# Where an option goes that clients put in the wrong place.
_HOMES = dict.fromkeys(("thinking", "documents"), "in chat_template_kwargs")


def check_fields(given: Any, typed: Any, path: str = "") -> None:
    """Refuses each field of the JSON that its conversion, `typed`, has no place for.

    A body with IGNORES_UNKNOWN_FIELDS is checked only for UNSUPPORTED options, at its top level,
    and for any REFUSED_FIELDS that it lists.
    """
    if getattr(typed, "IGNORES_UNKNOWN_FIELDS", False):
        lacked = UNSUPPORTED.keys() - typed.__struct_encode_fields__
        lacked.update(getattr(typed, "REFUSED_FIELDS", ()))
        given = {name: value for name, value in given.items() if name in lacked}
    if isinstance(typed, list) and typed and isinstance(typed[0], Struct):
        for index, (item, typed_item) in enumerate(zip(given, typed, strict=True)):
            check_fields(item, typed_item, f"{path}[{index}]")
    elif isinstance(typed, Struct):
        attributes = _attributes(type(typed))
        for name, value in given.items():
            field = f"{path}.{ascii(name)[1:-1][:80]}".removeprefix(".")
            if name in attributes:
                check_fields(value, getattr(typed, attributes[name]), field)
            elif name in UNSUPPORTED:
                if value and value != UNSUPPORTED[name]:
                    message = "This option is not supported. Leave it out, or send null."
                    raise BadRequest(message, field)
            elif name not in INERT and value not in (None, [], {}):
                raise BadRequest(f"There is no such option. {_advice(name, attributes)}", field)


@cache
def _attributes(kind: type[Struct]) -> dict[str, str]:
    return {field.encode_name: field.name for field in structs.fields(kind)}


def _advice(name: str, known: dict[str, str]) -> str:
    if name in _HOMES and "messages" in known:
        return f"Send it {_HOMES[name]}."
    matches = get_close_matches(name[:80], known, 1, 0.8)
    suggestion = "".join(f"Did you mean {near}? " for near in matches)
    if "sampling_params" in known:
        return f"{suggestion}Options such as temperature and max_new_tokens go in sampling_params."
    return f"{suggestion}/openapi.json lists the options."
