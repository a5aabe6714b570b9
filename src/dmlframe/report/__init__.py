"""Charts, tables and summaries. Their libraries are imported only when they are used."""
