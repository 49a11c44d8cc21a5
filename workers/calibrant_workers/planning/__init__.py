"""What is settled about a job before any GPU time is spent."""
