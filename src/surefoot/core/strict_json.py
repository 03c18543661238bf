from surefoot.core.storage import decode_json as decoded
from surefoot.core.storage import encode_json as encoded
from surefoot.core.storage import with_nan

__all__ = ["decoded", "encoded", "with_nan"]
