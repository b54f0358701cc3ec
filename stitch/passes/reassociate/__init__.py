"""Identities of the real numbers that leave less to compute. They may change how a result is rounded."""
