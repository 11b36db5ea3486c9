"""What a job records, and the table and picture made from it."""
