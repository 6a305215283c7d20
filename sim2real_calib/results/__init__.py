"""What a fit leaves behind: its folder, summary and report."""
