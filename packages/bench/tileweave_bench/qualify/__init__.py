"""`tileweave qualify`: every check and benchmark that needs real hardware, and their record."""
