"""Settings, records, the store, and numbers and lists as text. It needs no torch."""
