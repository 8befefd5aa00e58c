"""From the user's data to runs of rows that each belong to one group."""
