"""Bounds on input, well above real use. Past them, input is refused."""

MAX_RANK = 2**24 - 1
MAX_STEP = 2**53
MAX_DURATION_NS = 30 * 86_400 * 10**9
MAX_JSON_DEPTH = 256
# One trace event or one line of text.
MAX_RECORD_BYTES = 64 * 2**20
# Formats that must be parsed whole, such as pickles and API replies.
MAX_DOCUMENT_BYTES = 2**30
# Traces compress up to about 60 times. The ratio applies once the floor is passed.
MAX_COMPRESSION_RATIO = 500
COMPRESSION_RATIO_FLOOR_BYTES = 256 * 2**20
