"""What every benchmark uses: options, timing, comparison, targets and reports."""
