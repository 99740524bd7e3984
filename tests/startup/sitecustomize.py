"""For the interpreters that tests start. Collecting garbage would take a fifth of the time that they import for."""

import gc

gc.set_threshold(100_000)
