"""What every stage shares: errors, threads, batches of rows, folds and cross-products."""
