"""Fixed limits, set well above real use. Those that an operator may change are settings."""

MAX_LISTING_BYTES = 64 << 20
MAX_SPEC_BYTES = 8 << 20
MAX_NESTING = 32
MAX_SPEC_VALUES = 500_000
MAX_YAML_BODY_BYTES = 256 << 10
MAX_TARGETS = 64
MAX_PROFILES = 64
MAX_CLASSES = 100_000
MAX_LABELS = 64
MAX_PATTERNS = 10_000
