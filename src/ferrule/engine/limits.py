"""The limits on clients. Each lies above real use, and docs/api.md lists them all."""

MAX_BODY_BYTES = 16 << 20
MAX_PENDING_BYTES = 512 << 20  # of all the bodies that are being read or parsed
MAX_HEAD_BYTES = 64 << 10  # the request line and the headers
MAX_JSON_DEPTH = 64
MAX_JSON_BRACKETS = 1 << 18  # each array or object costs 30 times its two bytes once decoded

# Longer text is refused without being tokenized. Prose and code average 3 to 5.
MAX_CHARACTERS_PER_TOKEN = 32
MAX_TOKENIZE_LENGTH = 1 << 20  # characters or tokens, unless the context holds more

MAX_SEQUENCES = 4096  # `n` times the number of prompts
MAX_INPUT_ITEMS = 1 << 24  # prompt tokens and grammar characters, over all sequences
MAX_TOKEN_RULES = 1 << 20  # biases and stop tokens over all sequences; each can take 100 bytes
MAX_LOGPROBS = 1 << 22  # over all sequences, counting up to USUAL_OUTPUT_TOKENS of each output
USUAL_OUTPUT_TOKENS = 4096  # a request also reserves memory for so many when it arrives
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_GRAMMARS = 256  # different ones in a batch
MAX_TOOLS = 512
MAX_TOOL_CHARACTERS = 64 << 10  # in the schema of one tool
MAX_TOOLS_CHARACTERS = 512 << 10  # in all of them
MAX_INSTRUCT_CHARACTERS = 4096  # a reranker's instruction, which each document gets a copy of
MAX_NAME_CHARACTERS = 1024  # request ids, cache salts, model names and tool names

MAX_IMAGE_PIXELS = 1 << 26  # before resizing; more than a 64-megapixel photo has
MAX_IMAGE_SIDE = 1 << 15
MAX_BATCH_IMAGES = 4096  # over all prompts; --limit-mm-data-per-request is for each

PIECE_BYTES = 64 << 10  # a longer reply is rendered and sent about so much at a time

READ_TIMEOUT_S = 30  # for each MAX_HEAD_BYTES of a request to arrive
WRITE_TIMEOUT_S = 300  # for a client to read on, once the socket's buffers are full
