"""The stored jobs and journals: listing them, syncing them, and keeping them within their quota."""
