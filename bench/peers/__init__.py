"""Other libraries' ways to do the same work, each in its fastest form and on as many threads as we use."""

import numba

THREADS: int = numba.config.NUMBA_NUM_THREADS
