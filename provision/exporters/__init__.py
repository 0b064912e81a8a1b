"""The formats that a lock can be exported to."""
