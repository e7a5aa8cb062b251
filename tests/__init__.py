"""The test suite. `targets` says what is tested, `cases` on which problems, and `checks` against what."""
