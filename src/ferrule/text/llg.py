"""llguidance's C API (llguidance.h), which its Python package exports too.

The Python classes hold the GIL while they build a vocabulary, take in a token or copy a matcher,
and cannot stop a mask. These calls all release the GIL, and `llg_cancel` stops one.
"""

import ctypes
from ctypes import Structure, byref, c_bool, c_char_p, c_int32, c_size_t, c_uint32, c_uint64
from ctypes import c_void_p as pointer

from llguidance import LLParserLimits, _lib


class TokenizerInit(Structure):
    _fields_ = (
        ("vocab_size", c_uint32),
        ("tok_eos", c_uint32),
        ("token_lens", c_char_p),
        ("token_bytes", c_char_p),
        ("tokenizer_json", c_char_p),
        ("tokenize_assumes_string", c_bool),
        ("tokenize_fn", pointer),
        ("use_approximate_greedy_tokenize_fn", c_bool),
        ("tokenize_user_data", pointer),
        ("slices", pointer),
    )


class ParserLimits(Structure):
    _fields_ = (
        ("max_items_in_row", c_size_t),
        ("initial_lexer_fuel", c_uint64),
        ("step_lexer_fuel", c_uint64),
        ("step_max_items", c_size_t),
        ("max_lexer_states", c_size_t),
        ("max_grammar_size", c_size_t),
        ("precompute_large_lexemes", c_bool),
        ("verbose_errors", c_bool),
    )


class ConstraintInit(Structure):
    _fields_ = (
        ("tokenizer", pointer),
        ("log_buffer_level", c_uint32),
        ("log_stderr_level", c_uint32),
        ("ff_tokens_ok", c_bool),
        ("backtrack_ok", c_bool),
        ("limits", ParserLimits),
        ("room_for_new_limits", c_uint64 * 32),
    )


api = ctypes.CDLL(_lib.__file__)
for _name, _result, *_arguments in (
    ("llg_new_tokenizer", pointer, pointer, c_char_p, c_size_t),
    ("llg_free_tokenizer", None, pointer),
    ("llg_constraint_init_set_defaults", None, pointer, pointer),
    ("llg_new_matcher", pointer, pointer, c_char_p, c_char_p),
    ("llg_clone_matcher", pointer, pointer),
    ("llg_free_matcher", None, pointer),
    ("llg_matcher_consume_token", c_int32, pointer, c_uint32),
    ("llg_matcher_compute_mask_into", c_int32, pointer, pointer, c_size_t),
    ("llg_matcher_is_accepting", c_bool, pointer),
    ("llg_matcher_get_error", c_char_p, pointer),
    ("llg_matcher_get_cancellation_handle", pointer, pointer),
    ("llg_cancel", None, pointer),
    ("llg_free_cancellation_handle", None, pointer),
):
    _function = getattr(api, _name)
    _function.restype, _function.argtypes = _result, _arguments


def constraint_init(vocabulary: int, limits: dict[str, int]) -> ConstraintInit:
    """llguidance's defaults, but for these limits and with no log."""
    init, defaults = ConstraintInit(), LLParserLimits()
    api.llg_constraint_init_set_defaults(byref(init), vocabulary)
    for name, *_ in ParserLimits._fields_:
        assert getattr(init.limits, name) == getattr(defaults, name), "llguidance.h has changed"
    init.log_stderr_level = 0
    for name, value in limits.items():
        setattr(init.limits, name, value)
    return init
