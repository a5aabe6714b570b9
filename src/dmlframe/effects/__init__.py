"""Questions for a finished fit: for whom it works, whom to treat, and how far to trust it."""
