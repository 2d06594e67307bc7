class DatasetError(Exception):
    """The data or tokenizer cannot be used. The message says where, and what to do."""
