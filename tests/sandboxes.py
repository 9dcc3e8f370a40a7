"""Whether this machine can make a sandbox. The rest of the suite passes either way."""

import pytest

from flatstep.errors import FlatstepError
from flatten.control.sandboxing import require_bubblewrap

try:
    require_bubblewrap()
    HAS_SANDBOX = True
except FlatstepError:
    HAS_SANDBOX = False

needs_sandbox = pytest.mark.skipif(not HAS_SANDBOX, reason="needs bubblewrap and user namespaces")
