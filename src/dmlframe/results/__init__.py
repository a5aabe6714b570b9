"""A finished fit as plain values, and the tables that are made from it."""
